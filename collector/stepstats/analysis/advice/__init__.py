"""The verdict on what limits a step, and advice on what to change."""
