"""Which layers compute in which dtype."""
