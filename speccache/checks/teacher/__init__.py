"""`validate --teacher`: the cache against the target itself."""
