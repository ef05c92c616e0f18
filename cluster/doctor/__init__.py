"""`lockstep doctor`: a quick check of any host, and the full check of a GPU."""
