"""One rank: its model, its shard of the weights, and the steps it runs."""
