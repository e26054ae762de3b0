"""A capture under --window, which keeps only the shards that its followers need next."""
