"""What a trainer does to an engine between rollouts: pause it, update it, put it to sleep."""
