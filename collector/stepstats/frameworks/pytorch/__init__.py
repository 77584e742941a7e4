"""PyTorch. The modules here import it, so they are loaded only once the program has."""
