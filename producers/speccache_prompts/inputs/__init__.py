"""From `--data` to a stream of raw rows, whatever holds them."""
