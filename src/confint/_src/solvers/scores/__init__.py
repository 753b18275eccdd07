"""The scores and Hessians of a solution, from which every covariance is built."""
