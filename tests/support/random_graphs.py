"""Seeded random TensorFlow graphs, rich in what the optimizer rewrites and in what it must not."""

import random

import numpy as np
import tensorflow as tf

v1, raw = tf.compat.v1, tf.raw_ops
SHAPES = [(), (1,), (3,), (1, 3), (2, 3), (2, 1), (3, 3), (2, 2, 3), (0, 3)]
FLOATS, INTEGERS = [np.float32, np.float32, np.float64, np.float16], [np.int32, np.int64, np.uint8, np.int8]
SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1.0]


def names(text):
    return text.split()


UNARY = names("Neg Neg Abs Square Identity Identity StopGradient ZerosLike OnesLike Sign Floor Ceil Round")
BINARY = names("AddV2 AddV2 Add Sub Mul Mul Maximum Minimum SquaredDifference Div FloorDiv FloorMod RealDiv")
COMPARISONS = names("Equal NotEqual Less LessEqual Greater GreaterEqual")
REDUCTIONS = names("Sum Max Min Prod Mean")


class Builder:
    """With `exact`, it uses no op that NumPy may round differently, so the outputs must be equal to the last bit."""

    def __init__(self, seed, exact):
        self.random, self.exact = random.Random(seed), exact
        self.dtypes = [self.random.choice(FLOATS if exact else FLOATS[:3]), self.random.choice(INTEGERS)]
        self.feeds, self.depth = {}, 0

    def array(self, dtype, shape):
        choose, count = self.random.choice, int(np.prod(shape))
        if self.random.random() < 0.5:
            return np.full(shape, choose([0, 0, 1, 1, 2, -1, 0.5, -0.0])).astype(dtype)
        odd = SPECIAL if np.dtype(dtype).kind == "f" and self.exact else [0, 1, 100]
        values = [
            choose(odd) if self.random.random() < 0.15 else self.random.randint(-12, 12) / 2 for _ in range(count)
        ]
        return np.array(values).astype(dtype if np.dtype(dtype).kind == "f" else np.int64).astype(dtype).reshape(shape)

    def constant(self, dtype=None, shape=None):
        shape = self.random.choice([(), *SHAPES[:-1]]) if shape is None else shape
        return tf.constant(self.array(dtype or self.random.choice(self.dtypes), shape))

    def placeholder(self):
        shape, dtype = self.random.choice(SHAPES), self.random.choice(self.dtypes)
        declared = self.random.choice([shape, shape, None, [None] * len(shape), [None, *shape[1:]][: len(shape)]])
        tensor = v1.placeholder(dtype, declared)
        self.feeds[tensor.name] = self.array(dtype, shape)
        return tensor

    def pick(self, pool, like=None):
        fitting = [each for each in pool if like is None or each.dtype == like.dtype]
        if not fitting or (like is not None and self.random.random() < 0.5):
            return self.constant(None if like is None else like.dtype.as_numpy_dtype)
        return fitting[-1] if self.random.random() < 0.4 else self.random.choice(fitting)

    def grow(self, pool, count):
        makers = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("make_")]
        makers += [self.make_binary] * 5 + [self.make_unary] * 2
        for _ in range(count):
            waits = [self.random.choice(pool)] if self.random.random() < 0.12 else []
            make, value, state = self.random.choice(makers), self.pick(pool), self.random.getstate()
            try:
                with tf.control_dependencies([tf.group(*waits)] if waits and self.random.random() < 0.5 else waits):
                    self.random.setstate(state)
                    pool.append(make(value, pool))
                    if self.random.random() < 0.15:  # The same again.
                        self.random.setstate(state)
                        pool.append(make(value, pool[:-1]))
            except (ValueError, TypeError, IndexError):
                continue
        return pool

    def make_constant(self, x, pool):
        return self.constant()

    def make_unary(self, x, pool):
        op = self.random.choice([each for each in UNARY if self.supports(each, x)])
        for _ in range(self.random.choice([1, 1, 2])):
            x = getattr(raw, op)(**{"input" if op in ("Identity", "StopGradient") else "x": x})
        return x

    def make_binary(self, x, pool):
        name, y = self.random.choice([each for each in BINARY if self.supports(each, x)]), self.pick(pool, x)
        op = getattr(raw, name)
        if x.dtype.is_integer and ("Div" in name or "Mod" in name):
            return op(x=x, y=tf.constant(self.random.choice([1, 2, 3, -3 if x.dtype.min else 7]), x.dtype))
        return op(x=x, y=y) if self.random.random() < 0.6 else op(x=y, y=x)

    def supports(self, name, x):
        if x.dtype.is_floating:
            return self.exact or name not in (
                "Sign",
                "Floor",
                "Ceil",
                "Round",
                "FloorDiv",
                "FloorMod",
                "Div",
                "RealDiv",
            )
        unsigned = ("Neg", "Abs", "Sign", "SquaredDifference", "Square") if x.dtype.size == 1 else ()
        return name not in ("Floor", "Ceil", "Round", "RealDiv", *unsigned)

    def make_series(self, x, pool):
        if self.exact or not x.dtype.is_floating:
            return tf.nn.relu(tf.nn.relu(x))
        return self.random.choice([tf.tanh, tf.sin, tf.sigmoid, lambda y: tf.sqrt(tf.abs(y) + 1), lambda y: y**2.0])(x)

    def make_select(self, x, pool):
        if not self.exact and x.dtype.is_floating:
            return x
        test = getattr(raw, self.random.choice(COMPARISONS))(x=x, y=self.pick(pool, x))
        test = self.random.choice([tf.logical_not, tf.identity, lambda t: tf.logical_and(t, True)])(test)
        return tf.where(test, x, self.pick(pool, x))

    def make_cast(self, x, pool):
        dtype = tf.as_dtype(self.random.choice(self.dtypes))
        if x.dtype.is_floating and dtype.is_integer:
            return tf.cast(tf.where(tf.abs(x) < 100, tf.abs(x), tf.zeros_like(x)), dtype) if self.exact else x
        return raw.Cast(x=x, DstT=dtype)

    def make_reduction(self, x, pool):
        ops = REDUCTIONS if x.dtype.is_integer or not self.exact else REDUCTIONS[1:3]
        axes = self.random.choice([[], [0], [-1], list(range(len(x.shape)))])
        return getattr(raw, self.random.choice(ops[:4] if x.dtype.is_integer or 0 in x.shape else ops))(
            input=x, axis=tf.constant(axes, tf.int32), keep_dims=self.random.random() < 0.5
        )

    def make_layout(self, x, pool):
        order = self.random.sample(range(rank := len(x.shape)), rank)
        return self.random.choice(
            [
                lambda: tf.transpose(tf.transpose(x, order), self.random.choice([order, np.argsort(order).tolist()])),
                lambda: tf.reshape(tf.reshape(x, [-1]), raw.Shape(input=x)),
                lambda: tf.reshape(x, [-1, *x.shape[1:]]),
                lambda: tf.squeeze(tf.expand_dims(x, -1), [-1]),
                lambda: tf.tile(x, [self.random.choice([1, 1, 2]) for _ in order]),
                lambda: tf.broadcast_to(x, self.random.choice([(2, 3), (3, 3), (2, 2, 3)])),
                lambda: tf.concat([x, x], 0)[1:],
                lambda: tf.unstack(tf.stack([x, -x], -1), axis=-1)[1],
                lambda: tf.split(tf.concat([x, x + 1], -1), 2, -1)[1],
                lambda: x[..., None, ::-1][..., 0, :],
                lambda: tf.pad(x, [[0, self.random.choice([0, 0, 1])] for _ in order]),
                lambda: tf.gather(x, [0, 0], axis=-1),
                lambda: raw.AddN(inputs=[x]),
            ]
        )()

    def make_size(self, x, pool):
        size = self.random.choice([raw.Size, raw.Rank, lambda input: raw.Shape(input=input)[-1]])(input=x)
        return tf.fill(raw.Shape(input=x), tf.cast(size, x.dtype)) + x

    def make_product(self, x, pool):
        if x.dtype not in (tf.int32, tf.int64) and (self.exact or x.dtype.is_integer):
            return x
        return raw.MatMul(a=tf.transpose(x, [1, 0]), b=x)

    def nested(self, inputs, outer):
        """A result of the same type as the first input, and of its shape."""
        self.depth += 1
        try:
            pool = self.grow([*self.random.sample(outer, min(len(outer), 2)), *inputs], 4)
        finally:
            self.depth -= 1
        extra = [each for each in pool if each.dtype == inputs[0].dtype][-1]
        return inputs[0] + tf.concat([tf.reshape(extra, [-1]), tf.ones([1], extra.dtype)], 0)[0]

    def make_cond(self, x, pool):
        if self.depth > 1:
            return x
        test = self.random.choice([tf.constant(True), tf.constant(False), tf.size(x, tf.int32) > 2])
        return tf.cond(
            test, lambda: self.nested([x], pool), lambda: self.random.choice([x, self.constant(x.dtype.as_numpy_dtype)])
        )

    def make_while(self, x, pool):
        if self.depth > 1:
            return x
        times, loose = self.random.randint(0, 3), [tf.TensorShape([]), tf.TensorShape(None)]
        return tf.while_loop(lambda i, y: i < times, lambda i, y: (i + 1 * 1, self.nested([y], pool)), [0, x], loose)[1]

    def make_call(self, x, pool):
        if self.depth > 1:
            return x

        def function(first, second):
            return self.nested([first], [second]), self.constant(), second

        return self.random.choice(tf.function(function, autograph=False)(x, self.pick(pool)))

    def make_random(self, x, pool):
        if x.dtype not in (tf.float32, tf.float64):
            return x
        return x + raw.RandomUniform(shape=[1], dtype=x.dtype, seed=1, seed2=2)[0] if not self.depth else x

    def make_update(self, x, pool):
        """Each update waits for the read before it, so the order is fixed."""
        if self.depth or x.dtype not in (tf.float32, tf.int32, tf.int64):
            return x
        with tf.control_dependencies(None):
            variable = v1.Variable(np.ones((), x.dtype.as_numpy_dtype), use_resource=self.random.random() < 0.5)
        before = variable.read_value() + tf.zeros([], x.dtype)
        with tf.control_dependencies([before]):
            update = tf.group(variable.assign_add(1))
        with tf.control_dependencies([update]):
            return x + before * 3 + variable.read_value() * 1


def build(seed):
    """A GraphDef, its feeds, its fetches, and whether its results must be exact."""
    builder = Builder(seed, exact=seed % 4 != 3)
    (v1.enable_control_flow_v2 if seed % 3 == 0 else v1.disable_control_flow_v2)()
    with tf.Graph().as_default() as graph, np.errstate(all="ignore"):
        pool = builder.grow([builder.placeholder() for _ in range(3)], 22)
        fetches = [tf.identity(each, f"out{index}").name for index, each in enumerate(pool[3:]) if index % 2]
        fetches.append(builder.random.choice(pool).name)
        v1.variables_initializer(v1.global_variables(), "init")
    return graph.as_graph_def(), builder.feeds, fetches, builder.exact
