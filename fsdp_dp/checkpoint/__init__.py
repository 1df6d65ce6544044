"""Checkpoints: `contents` says what one holds, and `folder` how it lies on disk."""
