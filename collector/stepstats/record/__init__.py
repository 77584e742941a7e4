"""What runs in the training process. It starts no thread, and no failure of its own reaches the caller."""
