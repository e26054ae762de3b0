"""Files that run in vLLM's environment, where speccache is not installed."""
