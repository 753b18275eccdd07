"""The covariance estimators, with one module for each family."""
