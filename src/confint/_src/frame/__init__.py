"""The model frame: the rows and columns of one call, with their groups, weights, dependence and coding."""
