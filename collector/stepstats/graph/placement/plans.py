"""Placements of recorded runs, and the files that hold them."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stepstats.errors import InputError
from stepstats.formats.files import read_bytes
from stepstats.graph.model import Graph
from stepstats.graph.placement.chain import SCHEDULES
from stepstats.graph.placement.cluster import Cluster
from stepstats.graph.placement.graphs import first_rank, recorded_graph
from stepstats.graph.placement.nodes import Placement, cost_model_of, place_nodes
from stepstats.graph.placement.pipeline import DEFAULT_MICROBATCHES, place_pipeline
from stepstats.trace.model import Trace

_MAX_FILE_BYTES = 1 << 30


def place_run(traces: Sequence[Trace], cluster: Cluster, graph: Any = None, **options: Any) -> Placement:
    """Choose a device for each node of a recorded run. This calls `place_nodes()` with the run's costs.

    Args:
        traces: The run.
        cluster: The devices and their links.
        graph: The graph to place. By default, it is the run's own.
        options: The keyword arguments of `place_nodes()`.

    Returns:
        The same as `place_nodes()`.

    Example:
        from stepstats.graph.placement import Cluster, Device, load_first_rank, place_run

        placement = place_run(load_first_rank("runs/example"), Cluster([Device("CPU:0"), Device("CPU:1")]))
        print(placement.nodes, placement.step_ns)
    """
    traces = first_rank(traces)
    return place_nodes(recorded_graph(traces) if graph is None else graph, cost_model_of(traces), cluster, **options)


def predict_placement(traces: Sequence[Trace], placement_file: Path) -> int:
    """Return the step time, in nanoseconds, that the run in `traces` would have with a saved placement.

    `placement_file` is what `stepstats place --json` wrote. Only its choices are read, and none of its figures.
    """
    body = _read_object(placement_file)
    with naming(placement_file):
        cluster = Cluster.from_json(body)
        match body:
            case {"split_points": list(points)} if all(isinstance(each, str) for each in points):
                microbatches, schedule = (
                    body.get("microbatches", DEFAULT_MICROBATCHES),
                    body.get("schedule", SCHEDULES[0]),
                )
                return place_pipeline(
                    traces, cluster, microbatches=microbatches, schedule=schedule, split_points=points
                ).step_ns
            case {"nodes": dict(devices)} if all(isinstance(each, str) for each in devices.values()):
                traces = first_rank(traces)
                graph = recorded_graph(traces)
                is_whole = any(trace.source_graph or not trace.graphs for trace in traces)
                return place_run(traces, cluster, graph, pinned=_pins(graph, devices, is_whole)).step_ns
        raise InputError("not a placement: it needs split_points, a list of modules, or nodes, a device by name")


def read_cluster(path: Path) -> Cluster:
    """Read a `Cluster` from the keys `devices`, `link` and `links` of the JSON file at `path`."""
    body = _read_object(path)
    with naming(path):
        return Cluster.from_json(body)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _pins(graph: Graph, devices: Mapping[str, str], is_whole: bool) -> Mapping[str, str]:
    """What a session ran lacks the nodes that it pruned, and has its own for feeds and fetches."""
    if missing := [node.name for node in graph if node.name not in devices and node.op not in ("_Arg", "_Retval")]:
        raise InputError(f"it gives no device for {missing[0]}")
    return devices if is_whole else {name: device for name, device in devices.items() if name in graph}


def _read_object(path: Path) -> dict[str, Any]:
    contents = read_bytes(path, _MAX_FILE_BYTES)
    try:
        body = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON: {error}") from error
    if not isinstance(body, dict):
        raise InputError(f"{path}: must hold a JSON object")
    return body
