"""Caches that other tools wrote. The formats themselves are plug-ins."""
