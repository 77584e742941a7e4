"""Chooses devices from measured costs: for each node of a graph, or for each stage of a PyTorch model."""

from collector.graph.placement.cluster import Cluster, Device, Link
from collector.graph.placement.graphs import load_first_rank
from collector.graph.placement.nodes import Placement, place_nodes
from collector.graph.placement.pipeline import PipelinePlan, place_pipeline
from collector.graph.placement.plans import place_run, predict_placement, read_cluster

__all__ = [
    "Cluster",
    "Device",
    "Link",
    "PipelinePlan",
    "Placement",
    "load_first_rank",
    "place_nodes",
    "place_pipeline",
    "place_run",
    "predict_placement",
    "read_cluster",
]
