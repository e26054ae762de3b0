"""Reads a capture that is still running, through the files that it shares with its followers."""
