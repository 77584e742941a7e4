"""Chooses devices from measured costs: for each node of a graph, or for each stage of a PyTorch model."""

from stepstats.graph.placement.cluster import Cluster, Device, Link
from stepstats.graph.placement.graphs import load_first_rank
from stepstats.graph.placement.nodes import Placement, place_nodes
from stepstats.graph.placement.pipeline import PipelinePlan, place_pipeline
from stepstats.graph.placement.plans import place_run, predict_placement, read_cluster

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
