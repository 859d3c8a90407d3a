"""Errors, parsing and file handling that every other package shares."""
