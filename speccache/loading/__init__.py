"""Turns caches into a trainer's batches: the order of samples, prefetching and memory."""
