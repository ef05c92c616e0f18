"""`lockstep doctor --full`: proves or refutes each claim about this host's GPUs."""
