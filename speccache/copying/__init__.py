"""`speccache copy`, and the dataset card that it can write."""
