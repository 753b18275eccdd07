"""Quantile regression: an exact solver, and the density estimates that its covariances need."""
