"""The demo's job: a multi-layer perceptron, trained with Adam. It is also an example of annotating a loop."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from stepstats import StepStatsCollector

Array = Any  # NumPy's or CuPy's.

_CLASSES = 3
_WIDTHS = (2, 128, 384, 128, _CLASSES)
_BATCH = 1024
_LEARNING_RATE, _BETA1, _BETA2 = 3e-3, 0.9, 0.999


def choose_array_module() -> tuple[Any, str]:
    try:
        import cupy

        ones = cupy.ones((2, 2), cupy.float32)
        (ones @ ones).sum().get()  # Needs a GPU, the kernel compiler and cuBLAS.
    except Exception as error:
        reason = "CuPy is not installed" if isinstance(error, ModuleNotFoundError) else "CuPy cannot use a GPU"
        return np, f"NumPy ({reason})"
    return cupy, "CuPy"


class Network:
    def __init__(self, arrays: Any) -> None:
        self._xp = arrays
        self._random = np.random.default_rng(0)
        self._parameters: list[Array] = []  # Each layer's weights, then its bias.
        for fan_in, fan_out in pairwise(_WIDTHS):
            weights = self._random.normal(0, (2 / fan_in) ** 0.5, (fan_in, fan_out))
            self._parameters += arrays.asarray(weights, np.float32), arrays.zeros(fan_out, np.float32)
        self._layers = list(zip(self._parameters[::2], self._parameters[1::2], strict=True))
        self._moments = [(arrays.zeros_like(each), arrays.zeros_like(each)) for each in self._parameters]
        self.parameter_count = sum(each.size for each in self._parameters)

    def train(self, stats: StepStatsCollector, steps: int) -> None:
        for number, (points, labels) in enumerate(stats.iterate(self._batches(steps)), 1):
            with stats.step():
                self._train_on(stats, points, labels, number)

    def evaluate(self) -> tuple[float, float]:
        """Loss and accuracy on new points."""
        points, labels = map(self._xp.asarray, next(self._batches(1)))
        for index in range(len(self._layers)):
            points = self._layer(index, points)
        return float(self._loss(points, labels)[0]), float((points.argmax(1) == labels).mean())

    def _train_on(self, stats: StepStatsCollector, points: Array, labels: Array, number: int) -> None:
        with stats.node("input", "Copy") as producer:
            activations = [producer.output(self._xp.asarray(points))]
            labels = self._xp.asarray(labels)

        with stats.node("forward"):
            for index, (weights, _) in enumerate(self._layers):
                with stats.node(
                    f"dense{index}", "Dense", inputs=[producer], flops=2 * _BATCH * weights.size
                ) as producer:
                    activations.append(producer.output(self._layer(index, activations[-1])))

        with stats.node("loss", "SoftmaxCrossEntropy", inputs=[producer]) as producer:
            gradient = producer.output(self._loss(activations.pop(), labels)[1])

        gradients: list[Array] = []
        with stats.node("backward"):
            for index, (weights, _) in reversed(list(enumerate(self._layers))):
                flops = (4 if index else 2) * _BATCH * weights.size
                with stats.node(f"dense{index}", "DenseGrad", inputs=[producer], flops=flops) as producer:
                    inputs = activations.pop()
                    gradients[:0] = inputs.T @ gradient, gradient.sum(0)
                    if index:
                        gradient = (gradient @ weights.T) * (inputs > 0)
                    producer.output(gradient if index else gradients[0])

        with stats.node("optimizer", "Adam", inputs=[producer]):
            rate = _LEARNING_RATE * (1 - _BETA2**number) ** 0.5 / (1 - _BETA1**number)
            for parameter, gradient, (mean, square) in zip(self._parameters, gradients, self._moments, strict=True):
                mean += (1 - _BETA1) * (gradient - mean)
                square += (1 - _BETA2) * (gradient * gradient - square)
                parameter -= rate * mean / (self._xp.sqrt(square) + 1e-8)

    def _layer(self, index: int, inputs: Array) -> Array:
        weights, bias = self._layers[index]
        outputs = inputs @ weights + bias
        return outputs if index == len(self._layers) - 1 else self._xp.maximum(outputs, 0)

    def _loss(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        """The mean cross-entropy, and its gradient."""
        xp = self._xp
        shifted = logits - logits.max(1, keepdims=True)
        log_probabilities = shifted - xp.log(xp.exp(shifted).sum(1, keepdims=True))
        targets = labels[:, None] == xp.arange(_CLASSES)
        return -(log_probabilities * targets).sum() / _BATCH, (xp.exp(log_probabilities) - targets) / _BATCH

    def _batches(self, count: int) -> Iterator[tuple[Array, Array]]:
        for _ in range(count):
            labels = self._random.integers(_CLASSES, size=_BATCH)
            radii = self._random.uniform(0.2, 2, _BATCH)
            angles = 2 * np.pi * labels / _CLASSES + 3 * radii + self._random.normal(0, 0.2, _BATCH)
            yield np.stack((radii * np.cos(angles), radii * np.sin(angles)), 1).astype(np.float32), labels
