"""Optimized graphs, run in real TensorFlow. test_optimizer_real.py runs this."""

import json
import random

import numpy as np
import tensorflow as tf

from collector.graph import Graph, optimize, pass_names
from tests import random_graphs
from tests.helpers import DATA

v1 = tf.compat.v1


def session(graph_def, cpus=1):
    """With Grappler off, so that it runs the graph as it is written."""
    config = v1.ConfigProto(device_count={"CPU": cpus}, inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default() as graph:
        v1.import_graph_def(v1.GraphDef.FromString(graph_def.SerializeToString()), name="")
    return v1.Session(graph=graph, config=config)


def check_recordings():
    """The variables start from their recorded values, so the graph needs no initializer."""
    for folder in sorted(path.parent for path in DATA.glob("tensorflow/*/grappler")):
        case, recorded = json.loads((folder / "case.json").read_text()), np.load(folder / "io.npz")
        original = v1.GraphDef.FromString((folder / "graph.pb").read_bytes())
        starts = {key.partition("/")[2]: recorded[key] for key in recorded if key.startswith("before0/")}
        feeds = {name: recorded[f"feed/{name}"] for name in case["feeds"]}
        for passes in (None, *([name] for name in pass_names())):
            result = optimize(original, case["fetches"] + case["targets"], passes=passes, fail_on_errors=True)
            with session(result.to_graph_def(), case["cpu_devices"]) as running, running.graph.as_default():
                for name, value in starts.items():
                    handle = running.graph.get_tensor_by_name(f"{name.removesuffix(':0')}:0")
                    running.run(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
                for step in range(3):
                    fetched, _ = running.run([case["fetches"], case["targets"]], feeds)
                    for name, value in zip(case["fetches"], fetched, strict=True):
                        np.testing.assert_allclose(value, recorded[f"fetch{step}/{name}"], 1e-5, 1e-6)


def outputs(graph_def, feeds, fetches):
    with session(graph_def) as running:
        present = {node.name for node in graph_def.node}
        running.run("init")
        fed = {name: value for name, value in feeds.items() if name[:-2] in present}
        return [value for _ in range(2) for value in running.run(fetches, fed)]


def runnable(graph_def, feeds, fetches):
    """Shapes that were unknown may turn out not to fit."""
    good = []
    with session(graph_def) as running:
        running.run("init")
        for fetch in fetches:
            try:
                running.run(fetch, feeds)
                good.append(fetch)
            except tf.errors.OpError:
                continue
    return good


def check_random_graph(seed):
    """Gives the numbers of nodes that the fetches needed, before and after."""
    original, feeds, fetches, exact = random_graphs.build(seed)
    fetches = runnable(original, feeds, fetches)
    expected, chance = outputs(original, feeds, fetches), random.Random(seed)
    for passes in (chance.choices(pass_names(), k=3), None):
        result = optimize(original, [*fetches, "init"], passes=passes, fail_on_errors=True)
        found = outputs(result.to_graph_def(), feeds, fetches)
        for name, want, got in zip(fetches * 2, expected, found, strict=True):
            message = f"seed {seed}, {name}, passes {passes}"
            assert (got.dtype, got.shape) == (want.dtype, want.shape), message
            if exact or want.dtype.kind != "f":
                np.testing.assert_array_equal(got, want, message)
            else:
                np.testing.assert_allclose(got, want, 1e-3, 1e-3, err_msg=message)
    assert all(each.ending.startswith(("nothing changed", "under the minimum")) for each in result.graphs), result
    return len(Graph.of(original).ancestors({*result.keep})), len(result.graph)


def check_random_graphs(first, end):
    before, after = np.sum([check_random_graph(seed) for seed in range(first, end)], axis=0)
    assert after < 0.8 * before, (before, after)
