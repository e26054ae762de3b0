"""Repairs a corrupt cache, salvages its intact samples, and merges caches."""
