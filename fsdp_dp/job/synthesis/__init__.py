"""`fsdp-dp generate`: synthetic records from a finished run. Nothing here opens its data."""
