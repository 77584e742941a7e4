"""A plain Flax and Optax script. Run it with `stepstats run examples/with_flax.py`."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        hidden = nn.relu(nn.Dense(512, name="encoder")(images))
        hidden = nn.relu(nn.Dense(128, name="middle")(hidden))
        return nn.Dense(10, name="head")(hidden)


def batches(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        images = random.random((256, 784), np.float32)
        yield images, images[:, :10].argmax(1)


@jax.jit
def train_step(state, images, labels):
    def loss_of(params):
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


@jax.jit
def accuracy(state, images, labels):
    return (state.apply_fn(state.params, images).argmax(1) == labels).mean()


model = Classifier()
params = jax.jit(model.init)(jax.random.key(0), np.ones((1, 784), np.float32))
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3))
for epoch in range(2):
    for images, labels in batches(20):
        state, loss = train_step(state, images, labels)
    scores = [float(accuracy(state, images, labels)) for images, labels in batches(4)]
    print(f"epoch {epoch}: loss {float(loss)!r}, accuracy {np.mean(scores):.2f}")
