"""The producer that captures from a vLLM server, and that server's benchmark."""
