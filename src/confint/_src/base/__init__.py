"""Errors, array types and process-level helpers, which every other package may use."""
