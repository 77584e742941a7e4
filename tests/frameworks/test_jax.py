"""Real JAX on the CPU. Its compiled programs are played on the stand-in GPU."""

import re
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from collector import StepStatsCollector, summarize
from tests.helpers import node_names, run_code


@jax.jit
def work(x):
    return jax.lax.fori_loop(0, 6, lambda _, y: jnp.tanh(y @ y), x)


@pytest.mark.parametrize("waits", ["in the step", "after the step", "every fifth step", "never"])
@pytest.mark.parametrize("steps", [10, 80])
def test_asynchronous_dispatch_is_not_taken_for_a_fast_step(waits, steps):
    x = work(jnp.ones((400, 400))).block_until_ready()
    with StepStatsCollector(level="steps") as stats:
        started = time.monotonic_ns()
        for number in range(steps):
            with stats.step():
                x = work(x)
                if waits == "in the step":
                    x.block_until_ready()
            if waits == "after the step" or (waits == "every fifth step" and number % 5 == 4):
                x.block_until_ready()
    x.block_until_ready()
    true_mean = (time.monotonic_ns() - started) / steps

    summary = summarize(stats.trace())
    assert summary.step_time.samples == steps
    assert summary.step_time.mean_ns == pytest.approx(true_mean, rel=0.2)
    assert summary.step_time.p50_ns > true_mean / 3
    assert bool(summary.steps_outlasted_by_jax) == (waits != "in the step")


def test_donated_arrays_are_no_trouble_and_none_is_kept():
    update, x = jax.jit(lambda x: x @ x / 300, donate_argnums=0), jnp.ones((300, 300))
    with StepStatsCollector() as stats:
        for _ in range(8):
            with stats.step():
                x = update(x)
        assert sum(array.shape == (300, 300) for array in jax.live_arrays()) == 1
    assert summarize(stats.trace()).step_time.samples == 7


def test_jax_is_not_started_by_us():
    run_code("""
        import jax
        from collector import StepStatsCollector
        with StepStatsCollector() as stats, stats.step():
            pass
        assert not jax._src.xla_bridge.backends_are_initialized()
    """)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.sin(nn.Dense(8)(x))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Layer(name="second")(Layer(name="first")(x))
        with jax.named_scope("loss"):
            return jnp.exp(x).sum()


def test_kernels_get_flax_paths_and_named_scopes_from_the_live_program(gpu):
    x = jnp.ones((4, 8))
    weights = Net().init(jax.random.key(0), x)
    gradient = jax.jit(jax.value_and_grad(lambda weights: Net().apply(weights, x)))
    schedule = gradient.lower(weights).compile().as_text().partition("\nENTRY")[2]
    # As XLA launches them on a GPU: a kernel named for each fusion, and a library's for each product.
    found = re.findall(r'%(\S+) = \S+ (fusion|dot)\(.*op_name="([^"]*)"', schedule)
    assert len(found) == len(re.findall(r" (fusion|dot)\(", schedule)) > 8

    with StepStatsCollector(level="kernels") as stats:
        for _ in range(2):
            with stats.step():
                jax.block_until_ready(gradient(weights))
                gpu.graph([(re.sub(r"\W", "_", name), 1000) for name, _, _ in found])

    trace = stats.trace()
    names = node_names(trace, trace.device_events)
    for name, (_, _, op_name) in zip(names, found * 2, strict=True):
        scope = re.search(r"Net\)+/(.*)", op_name)
        assert name == f"Net/{scope[1]}" if scope else name
    nodes = {node.name: node for node in summarize(trace).nodes}
    assert nodes["Net/second/Dense_0"].gpu_ns_by_phase.keys() == {"forward", "backward"}
    assert nodes["Net/loss"].gpu_ns
