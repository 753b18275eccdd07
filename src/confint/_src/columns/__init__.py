"""Columns of any data library as arrays and codes, and the grouping, ordering and scheduling of their rows."""
