"""Sharding, replication and gradient reduction: the only code that knows the strategy."""
