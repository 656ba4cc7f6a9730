"""`prong batch`: a file of jobs in, and a file of their results out."""
