"""Phases, ops and modules from PyTorch, JAX and CuPy, with no annotation. None of them is imported for this."""
