"""Checks the code around the model, from the loader to the loss. See Note [Following]."""
