"""One module for each way of writing a conversation. A row may mix them."""
