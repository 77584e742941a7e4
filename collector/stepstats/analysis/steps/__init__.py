"""What is known of each single step, and which steps a figure is taken from."""
