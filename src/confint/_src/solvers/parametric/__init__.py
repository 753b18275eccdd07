"""The fit of a `ParametricLoss`, and the checks that its estimate is regular."""
