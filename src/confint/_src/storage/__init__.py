"""The stored format of results: a versioned payload of plain data, and the migration of older pickles."""
