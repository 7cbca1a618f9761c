"""Validated settings, and the names of stored files."""
