"""Cost models: the measured time and memory of each node."""
