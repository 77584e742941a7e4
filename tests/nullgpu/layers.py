"""A model whose layers no compiler can fuse with each other, and a measure of each layer that needs no profiler."""

from torch import nn

WIDTH = 64


def stack_of_blocks():
    """Each block has its own number of layers, and each product its own size, so that a swap of names would show."""
    blocks, inputs = [], WIDTH
    for widths in ((96,), (128, 160), (192, 224, 256)):
        layers = []
        for width in widths:
            layers += nn.Linear(inputs, width, bias=False), nn.GELU()
            inputs = width
        blocks.append(nn.Sequential(*layers))
    return nn.Sequential(*blocks, nn.Linear(inputs, 8, bias=False)).cuda()


def measure_layers(model, x, counter):
    """How far one of the null GPU's counters moves in each module's forward and backward, when its layers run alone."""
    measured = {}
    for name, layer in model.named_modules():
        if any(layer.children()):
            continue
        before = counter()
        output = layer(x)
        forward = counter() - before
        gradient = output.detach().clone()
        before = counter()
        output.backward(gradient)
        backward = counter() - before
        x = output.detach().requires_grad_()

        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            totals = measured.setdefault("/".join(parts[:depth]), {"forward": 0, "backward": 0})
            totals["forward"] += forward
            totals["backward"] += backward
    model.zero_grad()
    return measured
