"""The passes for torch.fx and torch.export. These modules import PyTorch."""
