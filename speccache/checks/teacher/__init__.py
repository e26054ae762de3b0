"""`validate --teacher`: compares a cache with the target model itself."""
