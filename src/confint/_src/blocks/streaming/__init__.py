"""Chunked processing of data that does not fit in memory."""
