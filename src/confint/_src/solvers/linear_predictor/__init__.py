"""The fit of a `LinearPredictorLoss` by Newton iteration, with nuisance parameters and separation."""
