"""Splits a graph by device: a GraphDef as TensorFlow does, and a PyTorch program into stages."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stepstats.graph.partition.arguments import Position
from stepstats.graph.partition.parts import Part, partition

if TYPE_CHECKING:
    from stepstats.graph.partition.stages import Stages

__all__ = ["Part", "Position", "partition", "split_stages"]


def split_stages(
    source: Any, *, devices: Mapping[str, Any] | None = None, split_points: Sequence[str] = ()
) -> "Stages":
    """Splits a GraphModule, an ExportedProgram or their Graph. The stages share the original's weights.

    A stage begins at each module in `split_points`, or else wherever the device changes. A node's device is its own,
    or what `devices` gives for its name or for a module around it.
    """
    from stepstats.graph.partition import stages  # It imports PyTorch.

    if devices and split_points:
        raise TypeError("give either devices or split points")
    return stages.split(source, devices or {}, split_points)
