"""The design matrix as blocks of rows, in memory or streamed in chunks."""
