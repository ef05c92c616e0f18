"""One step on one rank: requests become rows, and logits become tokens."""
