"""What `stepstats run` adds to a JAX step. Run it on a quiet machine: `python -m scripts.benchmark_jax`.

One process alternates between a watched function and the same function unwatched, so both see the same machine.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

_STEPS_IN_A_ROUND = 50


def compare(width: int, rounds: int) -> None:
    import jax
    import jax.numpy as jnp

    def train(weights: Any, batch: Any) -> tuple[Any, Any]:
        loss, gradient = jax.value_and_grad(lambda weights: jnp.tanh(batch @ weights).mean())(weights)
        return weights - gradient, loss

    def median_step(step: Any, weights: Any) -> float:
        times = []
        for _ in range(_STEPS_IN_A_ROUND):
            start = time.perf_counter()
            weights, loss = step(weights, batch)
            float(loss)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    batch = jnp.ones((width, width))
    watched, plain = jax.jit(train), sys.modules["jax._src.api"].jit(train)
    pairs = [(median_step(watched, batch), median_step(plain, batch)) for _ in range(rounds + 2)][2:]
    usual = statistics.median(without for _, without in pairs)
    added = statistics.median(with_us - without for with_us, without in pairs)
    print(f"a step of {usual * 1e3:.2f} ms takes {added * 1e6:.0f} us longer ({added / usual:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 512, 1024])
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for width in options.widths:
        if options.inside:
            compare(width, options.rounds)
            continue
        with tempfile.TemporaryDirectory() as folder:
            job = [__file__, "--inside", "--widths", str(width), "--rounds", str(options.rounds)]
            command = [sys.executable, "-m", "stepstats", "run", "--no-daemon", "-o", folder, *job]
            subprocess.run(command, stderr=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main()
