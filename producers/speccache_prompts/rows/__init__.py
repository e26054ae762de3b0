"""Parsing a row into what it holds: token ids, a conversation or plain text."""
