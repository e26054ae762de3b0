"""Repair, salvage and merge: making a sound cache from the files of others."""
