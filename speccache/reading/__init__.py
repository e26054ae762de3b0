"""Opens a cache and reads verified values from it. Only head and tensors import torch."""
