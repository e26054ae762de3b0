"""From a record to what it holds: token ids, a conversation or plain text."""
