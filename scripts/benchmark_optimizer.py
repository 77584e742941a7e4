"""The meta-optimizer beside Grappler's default pipeline, from GraphDef to GraphDef. It needs TensorFlow."""

import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from scripts.benchmark import row
from stepstats.graph import interface, optimize
from stepstats.protos import GraphDef

NODES, WIDTH, ROUNDS = 10_000, 16, 3


def wasteful_inference(tf: Any) -> list[Any]:
    """Dense layers with constant weights, and in each one a repeated product, identities and a dead branch."""
    value, chance = tf.compat.v1.placeholder(tf.float32, (8, WIDTH)), np.random.default_rng(0)
    while tf.compat.v1.get_default_graph().version < NODES:
        weights = tf.constant(chance.normal(size=(WIDTH, WIDTH)), tf.float32) * 0.1
        hidden = tf.matmul(value, weights) + tf.matmul(value, weights)
        tf.exp(hidden)
        value = tf.tanh(tf.identity(hidden) * 1.0 + tf.constant(chance.normal(size=WIDTH), tf.float32))
    return [tf.identity(value)]


def training(tf: Any) -> list[Any]:
    """A residual network with its gradients and updates, as TensorFlow builds them."""
    value = tf.compat.v1.placeholder(tf.float32, (None, WIDTH))
    for _ in range(NODES // 55):
        weights, bias = (tf.Variable(tf.zeros(shape)) for shape in ((WIDTH, WIDTH), (WIDTH,)))
        value += tf.nn.relu(tf.matmul(value, weights) + bias) * 0.5
    loss = tf.reduce_mean(tf.square(value))
    return [loss, tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(loss)]


def results(tf: Any, message: Any, keep: list[str]) -> Any:
    """Of the first kept node, as TensorFlow runs the graph with no optimizer of its own. Variables start random."""
    v1, chance = tf.compat.v1, np.random.default_rng(1)
    config = v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
    with tf.Graph().as_default() as graph, v1.Session(config=config) as session:
        tf.import_graph_def(v1.GraphDef.FromString(message.SerializeToString()), name="")
        handles = sorted((op for op in graph.get_operations() if op.type == "VarHandleOp"), key=lambda op: op.name)
        values = (chance.normal(0, 0.01, tf.TensorShape(op.get_attr("shape"))).astype("f4") for op in handles)
        pairs = zip(handles, values, strict=True)
        session.run([tf.raw_ops.AssignVariableOp(resource=op.outputs[0], value=value) for op, value in pairs])
        feeds = {"Placeholder:0": chance.normal(size=(8, WIDTH))}
        session.run(keep, feeds)
        return session.run(keep[0], feeds)


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def beside_grappler(build: Callable[[Any], list[Any]]) -> None:
    tf = importlib.import_module("tensorflow")
    grappler = importlib.import_module("tensorflow.python.grappler.tf_optimizer")
    with tf.Graph().as_default() as graph:
        keep = [each.name for each in build(tf)]
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph.as_graph_def())
    meta_graph.collection_def["train_op"].node_list.value.extend(keep)
    config = tf.compat.v1.ConfigProto()
    contenders = (
        lambda: grappler.OptimizeGraph(config, meta_graph),
        lambda: optimize(meta_graph.graph_def, keep, fail_on_errors=True).to_graph_def(),
    )
    rounds = [[seconds(work) for work in contenders] for _ in range(ROUNDS)]
    (their_time, theirs), (our_time, ours) = (
        sorted(runs, key=lambda run: run[0])[ROUNDS // 2] for runs in zip(*rounds, strict=True)
    )
    label = f"{build.__name__.replace('_', ' ')}, {len(meta_graph.graph_def.node):,} nodes"
    row(f"{label}: Grappler", f"{their_time:.2f} s")
    row("  ours", f"{our_time:.2f} s", f"under {their_time / 2:.2f} s", our_time < their_time / 2)
    row("  nodes left by Grappler", f"{len(theirs.node):,}")
    row("  by ours", f"{len(ours.node):,}", "no more", len(ours.node) <= len(theirs.node))
    is_same = np.allclose(results(tf, ours, keep), results(tf, meta_graph.graph_def, keep), 1e-4, 1e-5)
    row("  our results after a step, beside the original's", "equal" if is_same else "differ", "equal", is_same)


def long_chain(length: int = 100_000) -> None:
    graph = GraphDef()
    graph.node.add(name="0", op="Placeholder").attr["dtype"].type = 1  # type: ignore[assignment]
    for index in range(1, length):
        node = graph.node.add(name=str(index), op=("Tanh", "Identity", "Neg", "Neg")[index % 4], input=[str(index - 1)])
        node.attr["T"].type = 1  # type: ignore[assignment]
    taken, result = seconds(lambda: optimize(graph, [str(length - 1)], fail_on_errors=True).to_graph_def())
    row(f"a chain of {length:,} nodes, of which {len(result.node):,} are left", f"{taken:.2f} s")


def dispatch(calls: int = 100_000) -> None:
    def first(values: Any) -> Any:
        return values

    chosen, values = interface(first, cache=False), np.ones(8)
    chosen.implementation(lambda values: values)
    chosen(values)
    taken, _ = seconds(lambda: [chosen(values) for _ in range(calls)])
    row("a call through an interface, once it has chosen", f"{taken / calls * 1e6:.1f} us")


def main() -> None:
    dispatch()
    long_chain()
    beside_grappler(wasteful_inference)
    beside_grappler(training)


if __name__ == "__main__":
    main()
