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
    """Split a PyTorch program into the stages of a pipeline. The stages share the original's weights.

    Args:
        source: A `GraphModule`, an `ExportedProgram`, or the `Graph` of one.
        devices: A device for some nodes or modules, by name, such as a `device_map`. A node uses its own device, or
            the one given for its name or for a module around it.
        split_points: The modules at which a new stage begins. Without them, one begins wherever the device changes.

    Returns:
        An object that you can call like the original. Its `stages` each have a device and a module.
    """
    from stepstats.graph.partition import stages  # It imports PyTorch.

    if devices and split_points:
        raise TypeError("give either devices or split points")
    return stages.split(source, devices or {}, split_points)
