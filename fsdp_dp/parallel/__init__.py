"""Sharding, replication and gradient reduction: the only code that shards or reduces."""
