"""Methods that turn estimates and their sampling variability into confidence intervals and p-values."""
