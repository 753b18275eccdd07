"""The loss functions that the estimators minimise, with their per-row derivatives."""
