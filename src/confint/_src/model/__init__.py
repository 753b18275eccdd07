"""Fitted models, and the tables of estimates and intervals that are computed from them."""
