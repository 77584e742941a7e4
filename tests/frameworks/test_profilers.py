"""The folders that the real profilers of JAX and TensorFlow leave, on the CPU."""

import importlib.util

import pytest

from stepstats import load
from stepstats.trace.model import Phase
from tests.support.helpers import run_code, span_counts

JAX = """
    import sys
    import jax, jax.numpy as jnp

    def loss(weights, x):
        for index, weight in enumerate(weights):
            with jax.named_scope(f"layer{index}"):
                x = jnp.tanh(x @ weight)
        return x.sum()

    @jax.jit
    def step(weights, x):
        return [weight - 0.1 * gradient for weight, gradient in zip(weights, jax.grad(loss)(weights, x))]

    x = jnp.ones((384, 384))
    weights = jax.block_until_ready(step([x, x], x))
    with jax.profiler.trace(sys.argv[1]):
        for number in range(10, 16):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                with jax.profiler.TraceAnnotation("load"):
                    batch = jax.device_put(x)
                weights = step(weights, batch)
        jax.block_until_ready(weights)
"""

TENSORFLOW = """
    import sys
    import tensorflow as tf

    weights, x = [tf.Variable(tf.ones((64, 64))) for _ in range(2)], tf.ones((64, 64))

    def step(x):
        with tf.GradientTape() as tape:
            for index, weight in enumerate(weights):
                with tf.name_scope(f"layer{index}"):
                    x = tf.tanh(x @ weight)
            loss = tf.reduce_sum(x)
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.1 * gradient)

    ways = tf.function(step), tf.function(step, jit_compile=True), step
    for way in ways:
        way(x)
    with tf.profiler.experimental.Profile(sys.argv[1]):
        for number, way in enumerate(ways):
            with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                way(x)
"""


def ops_of(trace, step):
    nodes = [trace.names.nodes[node] for node in trace.spans["node"][trace.spans["step"] == step]]
    return [node for node in nodes if node.is_op]


def test_jaxs_ops_have_their_scope_phase_line_and_step_although_python_runs_ahead(tmp_path):
    run_code(JAX, tmp_path)
    [trace] = load(tmp_path)
    assert trace.steps["number"].tolist() == list(range(10, 16))
    first, *others = (sorted(ops_of(trace, step)) for step in range(10, 16))
    assert others == [first] * 5
    expected = {((f"layer{index}",), phase) for index in (0, 1) for phase in (Phase.FORWARD, Phase.BACKWARD)}
    assert {(op.modules, op.phase) for op in first if op.modules} == expected
    assert {trace.names.stacks[op.stack][-1].function for op in first if op.phase == Phase.FORWARD} == {"loss"}
    counts = span_counts(trace)
    assert {node.name: counts[node.name] for node in trace.names.nodes[1:] if not node.is_op} == {"load": 6}


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow")
def test_tensorflows_ops_are_found_in_a_graph_under_xla_and_in_eager_mode(tmp_path):
    run_code(TENSORFLOW, tmp_path)
    [trace] = load(tmp_path)
    in_graph, compiled, eager = ([op for op in ops_of(trace, step) if op.op == "MatMul"] for step in range(3))
    assert sorted(op.phase for op in in_graph) == [Phase.FORWARD] * 2 + [Phase.BACKWARD] * 3
    assert ("layer0/matmul", Phase.FORWARD) in {(op.name, op.phase) for op in compiled}
    assert len(eager) == 5
