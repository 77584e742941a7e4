"""Turns PyTorch's op events into names, FLOPs and memory, for both live runs and imported traces."""
