"""Resampling plans for the bootstrap and for simulation, and fast paths that compute their replicates."""
