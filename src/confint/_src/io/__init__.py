"""Data sources: frames, matrices, files and Dask collections."""
