"""`stepstats partition`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepstats import text
from stepstats.errors import InputError

if TYPE_CHECKING:
    from stepstats.graph.partition import Part

_INDEX = "partitions.json"


@click.command()
@click.argument("graph", type=Path)
@click.option(
    "-o", "--output", type=Path, required=True, metavar="DIR", help="The folder for the parts and for partitions.json."
)
@click.option(
    "--feed",
    "feeds",
    multiple=True,
    metavar="TENSOR",
    help="A tensor that becomes an argument of its part. May be repeated.",
)
@click.option(
    "--fetch",
    "fetches",
    multiple=True,
    metavar="TENSOR",
    help="A tensor that becomes a result of its part. May be repeated.",
)
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="NODE",
    help="A node that must run but gives no result. May be repeated.",
)
@click.option("--default-device", default="", metavar="DEVICE", help="The device for nodes that name none.")
@click.option(
    "--incarnation",
    "incarnations",
    type=(str, int),
    multiple=True,
    metavar="DEVICE N",
    help="The incarnation number of a device. Without this option, every device has 1.",
)
@click.option("--ints-on-device", is_flag=True, help="Keep int32 arguments and results out of host memory.")
@click.option("--text", "as_text", is_flag=True, help="Write the parts as .pbtxt text files.")
def partition(
    graph: Path, output: Path, incarnations: Sequence[tuple[str, int]], as_text: bool, **options: Any
) -> None:
    """Split a GraphDef into one graph for each device, joined by sends and receives.

    With --fetch or --target, only the nodes that those need are kept.
    """
    import json

    from stepstats.formats.files import write_bytes
    from stepstats.formats.outputs import spare_inputs
    from stepstats.formats.tensorflow.files import read_graph, write_message
    from stepstats.graph.partition import partition as split

    message = read_graph(graph)
    try:
        parts = split(message, incarnations=dict(incarnations) or None, **options)
    except InputError as error:
        raise InputError(f"{graph}: {error}") from error

    files = [output / f"partition_{number}.{'pbtxt' if as_text else 'pb'}" for number in range(len(parts))]
    for file in (*files, output / _INDEX):
        spare_inputs(file, [graph])
    index = [_describe(part, file) for part, file in zip(parts, files, strict=True)]
    for part, file, entry in zip(parts, files, index, strict=True):
        write_message(part.graph_def, file)
        counts = ", ".join(f"{entry[key]:,} {key}" for key in ("nodes", "sends", "receives"))
        click.echo(text.printable(f"{file}  {part.device}  {counts}"))
    write_bytes(output / _INDEX, json.dumps(index, indent=1).encode())
    if others := sorted(set(output.glob("partition_*.pb*")) - set(files)):
        click.echo(text.printable(f"stepstats: {others[0]} is from before, and no part of this graph"), err=True)


def _describe(part: "Part", file: Path) -> dict[str, Any]:
    from collections import Counter

    ops = Counter(node.op for node in part.graph_def.node)
    return {
        "device": part.device,
        "file": file.name,
        "function_name": part.function_name,
        "nodes": ops.total(),
        "sends": ops["_Send"] + ops["_HostSend"],
        "receives": ops["_Recv"] + ops["_HostRecv"],
        "args": [position._asdict() for position in part.arguments],
        "rets": [position._asdict() for position in part.results],
    }
