"""Optimized graphs, run in real TensorFlow. test_optimizer_real.py runs this."""

import inspect
import json
import random

import numpy as np
import tensorflow as tf

from stepstats.graph import Graph, optimize, pass_names
from stepstats.graph.graphdef import kernels
from stepstats.graph.graphdef.tensors import NUMPY_TYPES, to_array
from tests.support import random_graphs
from tests.support.helpers import DATA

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


def check_switched_gradients():
    """Each forward function passes its own number of tensors to its backward function, so both calls must change."""

    def implementation(device, body):
        attributes = {"api_implements": "cube", "api_preferred_device": device}
        return tf.function(body, experimental_attributes=attributes, autograph=False)

    bodies = (lambda x: x * x * x), (lambda x: tf.exp(tf.math.log(x) * 3) * tf.cos(x - x))
    for called, other in (bodies, bodies[::-1]):
        with tf.Graph().as_default() as graph, tf.device("/cpu:0"):
            x = v1.placeholder(tf.float32, (2,), "x")
            for device, body in (("CPU", other), ("GPU", called)):
                cube = implementation(device, body)(x)
                [gradient] = tf.gradients(cube, x)
            fetches = [tf.identity(cube).name, tf.identity(gradient).name]
        original = graph.as_graph_def()
        result = optimize(original, fetches, fail_on_errors=True).to_graph_def()
        assert [each.attr["api_preferred_device"].s for each in result.library.function] == [b"CPU"] * 2
        with session(result) as running:
            np.testing.assert_allclose(running.run(fetches, {"x:0": [1, 2]}), [[1, 8], [3, 12]], 1e-5)


def kernel_calls(op, draw, chance):
    """Keywords for an op. Many are invalid on purpose: TensorFlow's errors must not be folded away."""
    shape = chance.choice([(), (3,), (2, 3), (3, 3), (2, 1, 3), (0, 2)])
    x, axis, rank = draw(shape), chance.randint(-2, 2), len(shape)
    small = lambda low, high, count=rank: np.array([chance.randint(low, high) for _ in range(count)], np.int32)  # noqa: E731
    flags = lambda *keys: {key: chance.random() < 0.5 for key in keys}  # noqa: E731
    other, masks = draw(chance.choice([shape, shape, (), (3,), (2, 1)])), ("begin", "end", "new_axis", "shrink_axis")
    special = {
        "AddN": {"inputs": [x, other, x]},
        "BatchMatMul": {"x": x, "y": other, **flags("adj_x", "adj_y")},
        "BatchMatMulV2": {"x": x, "y": other, **flags("adj_x", "adj_y")},
        "BiasAdd": {"value": x, "bias": draw((3,)), "data_format": chance.choice(["NHWC", "NCHW"])},
        "BroadcastGradientArgs": {"s0": small(1, 2), "s1": small(1, 2, chance.randint(0, 3))},
        "BroadcastTo": {"input": x, "shape": (2, 3, 3)},
        "Cast": {"x": x, "DstT": chance.choice(list(NUMPY_TYPES.values()))},
        "ConcatV2": {"values": [x, other], "axis": axis},
        "Fill": {"dims": small(0, 3), "value": draw(())},
        "GatherV2": {"params": x, "indices": small(-1, 2), "axis": axis},
        "InvertPermutation": {"x": chance.choice([small(0, 2, 3), [2, 0, 1]])},
        "MatMul": {"a": x, "b": other, **flags("transpose_a", "transpose_b")},
        "Pack": {"values": [x, other], "axis": axis},
        "Pad": {"input": x, "paddings": small(0, 2, 2 * rank).reshape(-1, 2)},
        "PadV2": {"input": x, "paddings": small(0, 2, 2 * rank).reshape(-1, 2), "constant_values": draw(())},
        "Range": dict(zip(("start", "limit", "delta"), small(-5, 5, 3), strict=True)),
        "Reshape": {"tensor": x, "shape": chance.choice([[-1], [3, -1], [1, 3]])},
        "ReverseV2": {"tensor": x, "axis": [axis]},
        "Select": {"condition": np.real(other) > 0, "x": x, "y": draw(shape)},
        "SelectV2": {"condition": np.real(other) > 0, "t": x, "e": other},
        "Slice": {"input": x, "begin": small(0, 1), "size": small(-1, 2)},
        "Split": {"axis": axis, "value": x, "num_split": chance.choice([1, 3])},
        "Squeeze": {"input": x, "axis": chance.choice([[], [axis]])},
        "StridedSlice": {"input": x, "begin": small(-3, 3), "end": small(-3, 3), "strides": small(-1, 2)}
        | {f"{key}_mask": chance.choice([0, 0, 1, 2]) for key in (*masks, "ellipsis")},
        "Tile": {"input": x, "multiples": small(0, 2)},
        "Transpose": {"x": x, "perm": np.array(chance.sample(range(rank), rank), np.int32)},
        "Unpack": {"value": x, "num": 3, "axis": axis},
    }
    names = [
        name
        for name, each in inspect.signature(getattr(tf.raw_ops, op)).parameters.items()
        if each.default is each.empty
    ]
    return special.get(op) or dict(zip(names, (x, axis if names[-1] in ("axis", "dimension") else other), strict=False))


def check_kernels(attempts=60):
    """Each op on constants of every type, beside TensorFlow's own kernel."""
    chance, compared = random.Random(0), set()
    for op in sorted(kernels.FOLDABLE) * attempts:
        dtype = chance.choice([*NUMPY_TYPES.values(), *map(np.dtype, ("f4", "f4", "f8", "i4", "i4", "i8", "?"))])
        numbers = chance.choice(
            [[0.5, 1, 2, 3.25, 7], [-7, -2.5, -1, 0, 1.5, 2, 5, 120], [*random_graphs.SPECIAL, 3e9, 1e-40]]
        )

        def draw(shape, dtype=dtype, numbers=numbers):
            with np.errstate(all="ignore"):
                return np.reshape(chance.choices(numbers, k=int(np.prod(shape))), shape).astype(dtype)

        keywords = kernel_calls(op, draw, chance)
        with tf.Graph().as_default() as graph:
            try:
                results = getattr(tf.raw_ops, op)(**keywords)
            except (TypeError, ValueError):
                continue
            keep = [tf.identity(each).name for each in tf.nest.flatten(results)]
        folded = optimize(
            graph.as_graph_def(), keep, passes=["constfold"], min_graph_nodes=0, fail_on_errors=True
        ).graph
        sources = [folded[folded[name[:-2]].inputs[0][0]] for name in keep]
        if sources[0].op != "Const":
            continue
        try:
            expected = tf.nest.flatten(getattr(tf.raw_ops, op)(**keywords))
        except (tf.errors.NotFoundError, tf.errors.UnimplementedError):  # No kernel for this type.
            continue
        compared.add(op)
        for source, want in zip(sources, expected, strict=True):
            message = source.attr["value"].tensor
            got = tf.io.parse_tensor(message.SerializeToString(), want.dtype).numpy()
            np.testing.assert_array_equal(to_array(message), got, strict=True)
            assert np.shape(got) == want.shape, (op, keywords)
            if kernels.is_approximate(Graph.of(graph.as_graph_def())[op]):
                np.testing.assert_allclose(got, want, 1e-5, 1e-6, err_msg=f"{op} {keywords}")
            else:
                np.testing.assert_array_equal(got, want, f"{op} {keywords}")
    assert compared == kernels.FOLDABLE, kernels.FOLDABLE - compared
