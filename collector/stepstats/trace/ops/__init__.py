"""From PyTorch's op events to names, FLOPs and memory. Live runs and imported traces both come through here."""
