"""Monte Carlo studies of the coverage of intervals: on resamples of a fit's data, or on generated data."""
