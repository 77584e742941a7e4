"""Partitions fresh graphs both in a real session and with stepstats. test_partition.py runs this."""

import json
import random

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import rewriter_config_pb2

from stepstats import load
from stepstats.graph.partition import partition
from stepstats.graph.placement import Cluster, Device, Link, place_run
from tests.support.helpers import DATA
from tests.support.partitions import structure

v1 = tf.compat.v1
DEVICES = 3


def on(index):
    return tf.device(f"/cpu:{index}")


def config():
    options = v1.ConfigProto(device_count={"CPU": DEVICES})
    options.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    options.graph_options.rewrite_options.CopyFrom(rewriter_config_pb2.RewriterConfig(disable_meta_optimizer=True))
    return options


def loop(x):
    def body(i, value):
        with on(1):
            value = tf.tanh(value) + x
        with on(2):
            value = value * value + value
        return i + 1, value

    return tf.while_loop(lambda i, _: i < 3, body, [0, x], parallel_iterations=4)[1]


def nested_loops(x):
    def inner(j, value):
        with on(2):
            value = tf.sin(value)
        return j + 1, value

    def outer(i, value):
        with on(1):
            value = tf.while_loop(lambda j, _: j < i, inner, [0, value])[1]
        return i + 1, value + 1

    return tf.while_loop(lambda i, _: i < 3, outer, [0, x])[1]


def control_edge_in_a_loop(x):
    def body(i, value):
        with on(1):
            first = tf.exp(value)
        with on(2), tf.control_dependencies([first]):
            second = tf.cos(value)
        return i + 1, second

    return tf.while_loop(lambda i, _: i < 2, body, [0, x])[1]


def branches(x):
    def far():
        with on(2):
            return x * 2

    with on(1):
        return tf.cond(tf.reduce_sum(x) > 0, far, lambda: x - 1)


def mixed_types(x):
    with on(1):
        shape, words, (values, places) = tf.shape(x), tf.strings.as_string(x), tf.math.top_k(x, 2)
    with on(2):
        lengths = tf.cast(tf.strings.length(words), tf.float32)
        return tf.reshape(lengths, shape) + tf.cast(places, tf.float32) + tf.where(values > 0, values, x)


def reference_variable(x):
    with on(1):
        variable = v1.Variable(tf.ones([2, 2]), use_resource=False)
        written = v1.assign(variable, x)
    with on(2):
        return tf.raw_ops.AddV2(x=written, y=tf.exp(x)) * tf.raw_ops.Neg(x=written)


def resource_variable(x):
    with on(1):
        variable = v1.Variable(tf.ones([2, 2]), use_resource=True)
        with tf.control_dependencies([variable.assign(x, read_value=False)]):
            value = variable.read_value()
    with on(2):
        return value + x


def random_graph(seed):
    def build(x):
        choose, values = random.Random(seed), [x]
        for _ in range(30):
            with on(choose.randrange(DEVICES)), tf.control_dependencies(choose.sample(values, choose.randrange(2))):
                a, b = choose.choice(values), choose.choice(values)
                kinds = [
                    lambda a, b: a + b,
                    lambda a, b: tf.reshape(a, tf.shape(b)),
                    lambda a, b: tf.cast(a > b, tf.float32),
                    lambda a, b: tf.concat(tf.split(a, 2)[::-1], 0),
                ]
                values.append(choose.choice(kinds)(a, b))
        return tf.add_n(values)

    return build


def compare(build):
    with tf.Graph().as_default() as graph, on(0):
        x = v1.placeholder(tf.float32, [2, 2], name="x")
        y = tf.identity(build(x), name="y")
    metadata = v1.RunMetadata()
    with v1.Session(graph=graph, config=config()) as session:
        options = v1.RunOptions(output_partition_graphs=True)
        session.run(y, {x: np.ones((2, 2))}, options=options, run_metadata=metadata)
    parts = partition(graph.as_graph_def(), feeds=["x:0"], fetches=["y:0"])
    ours, theirs = structure(part.graph_def for part in parts), structure(metadata.partition_graphs)
    assert len(parts) > 1
    assert ours == theirs, (build.__name__, [key[:3] for key in ours - theirs], [key[:3] for key in theirs - ours])


def run_parts_as_functions():
    """Each on its own device, talking through the session's rendezvous."""
    with tf.Graph().as_default() as graph, on(0):
        x = v1.placeholder(tf.float32, [2, 2], name="x")
        y = tf.identity(mixed_types(x), name="y")
    value = np.array([[1, -2], [3, 4]], np.float32)
    with v1.Session(graph=graph, config=config()) as session:
        expected = session.run(y, {x: value})

    caller = v1.GraphDef()
    caller.versions.CopyFrom(graph.as_graph_def().versions)
    caller.node.add().CopyFrom(x.op.node_def)
    parts = partition(graph.as_graph_def(), feeds=["x"], fetches=["y"])
    for part in parts:
        caller.library.function.add().ParseFromString(part.to_function().SerializeToString())
        inputs = ["x"] * len(part.arguments)
        caller.node.add(name=part.function_name, op=part.function_name, input=inputs, device=part.device)
    with tf.Graph().as_default():
        tf.import_graph_def(caller, name="")
        with v1.Session(config=config()) as session:
            names = [part.function_name for part in parts]
            result = session.run([f"{names[0]}:0", *names[1:]], {"x:0": value})[0]
    np.testing.assert_array_equal(result, expected)


def run_placed(case, *, has_shared_constant=False):
    """TensorFlow takes our devices as they are, computes what it did before, and splits the graph as we do."""
    folder = DATA / "tensorflow" / case
    names, values = json.loads((folder / "case.json").read_text()), np.load(folder / "io.npz")
    traces = load(*sorted(folder.glob("run_metadata_?.pb")), graph=folder / "graph.pb")
    cluster = Cluster([Device(f"CPU:{index}") for index in range(DEVICES)], Link(latency_ns=0))
    placed, metadata = place_run(traces, cluster, effort=0.1).to_graph_def(), v1.RunMetadata()
    with tf.Graph().as_default() as graph, v1.Session(config=config()) as session:
        tf.import_graph_def(v1.GraphDef.FromString(placed.SerializeToString()), name="")
        for name in (key.removeprefix("before0/") for key in values if key.startswith("before0/")):
            initializer = graph.get_operation_by_name(f"{name.removesuffix(':0')}/Assign")
            session.run(initializer, {initializer.inputs[1]: values[f"before0/{name}"]})
        feeds = {name: values[f"feed/{name}"] for name in names["feeds"]}
        options = v1.RunOptions(output_partition_graphs=True)
        results = session.run([*names["fetches"], *names["targets"]], feeds, options=options, run_metadata=metadata)
    for name, result in zip(names["fetches"], results, strict=False):
        np.testing.assert_allclose(result, values[f"fetch0/{name}"], rtol=1e-4, atol=1e-6)
    parts = partition(placed, **{key: names[key] for key in ("feeds", "fetches", "targets")})
    ours, theirs = structure(part.graph_def for part in parts), structure(metadata.partition_graphs)
    assert len(parts) > 1
    assert [part.device for part in parts] == sorted(each.node[0].device for each in metadata.partition_graphs)
    if not has_shared_constant:  # A session would first give each device a copy of it.
        assert ours == theirs, (case, [key[:3] for key in ours - theirs], [key[:3] for key in theirs - ours])


if __name__ == "__main__":
    v1.disable_control_flow_v2()
    named = loop, nested_loops, control_edge_in_a_loop, branches, mixed_types, reference_variable, resource_variable
    for each in (*named, *map(random_graph, range(10))):
        compare(each)
    run_parts_as_functions()
    run_placed("mlp_train", has_shared_constant=True)
    run_placed("while_rnn")
