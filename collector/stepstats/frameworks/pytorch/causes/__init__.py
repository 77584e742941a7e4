"""The causes of lost time and memory that a PyTorch job can see for itself. docs/causes.md describes them."""
