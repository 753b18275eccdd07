"""Functions of estimates, with their derivatives: the inputs of the delta method."""
