"""What scripts that were written for Opacus use, beyond `make_private`."""
