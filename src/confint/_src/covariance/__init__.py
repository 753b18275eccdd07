"""Standard errors and degrees of freedom from the scores and Hessians of a solution."""
