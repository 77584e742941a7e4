"""Choosing among a GraphDef's functions, and among Python's."""

import contextlib
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from stepstats import CostModel, InputError, load
from stepstats.graph import Disagreement, ImplementationLibrary, interface, optimize
from stepstats.graph.graphdef.inlining import called_function
from stepstats.graph.implementations import arrays
from stepstats.graph.implementations.fingerprints import fingerprint
from stepstats.protos import AttrValue
from tests.support.graph_builders import call, function, graph, node, optimized, placeholder, recorded, value_of
from tests.support.helpers import DATA, MS, run_python, spin

CPU, GPU = "__inference_axpy_cpu_211", "__inference_axpy_gpu_203"
VARIANTS = sorted(path.name.partition(".")[0] for path in DATA.glob("tensorflow/function_library/selection/*.in.pb"))


def selected(message, **options):
    return optimize(message, passes=["implementation_selection"], min_graph_nodes=0, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_selection_equals_tensorflow_s(variant):
    def calls(nodes):
        return {each.name: called_function(each) for each in nodes}

    given, theirs = (recorded("function_library", f"selection/{variant}.{end}.pb") for end in ("in", "out"))
    result = selected(given)
    # Q18: TensorFlow swaps two functions that both suit the device.
    assert calls(result.graph) == calls((given if variant == "all_prefer_gpu" else theirs).node)
    # Q17: it says nothing of a faulty library.
    said = {"signature_mismatch": "inputs differ", "device_without_interface": "no interface", "unplaced": "no device"}
    assert [key for key, words in said.items() if words in str(result)] == ([variant] if variant in said else [])


def implementation(name, device, interface="i", **options):
    return function(name, api_implements=interface, api_preferred_device=device, **options)


def test_a_bad_signature_turns_off_its_own_interface_only():
    functions = [implementation(*each) for each in (("a", "CPU"), ("b", "GPU"), ("c", "CPU", "j"))]
    message = graph(functions=[*functions, implementation("d", "GPU", "j", arguments=("a", "b"))])
    library = ImplementationLibrary(message)
    assert (library.equivalents("a"), library.equivalents("c"), library.equivalents("unknown")) == (["b"], [], [])
    assert [library.best(name, "/job:w/task:0/device:GPU:1") for name in "ac"] == ["b", "c"]
    with pytest.raises(InputError, match="d and c both implement j, but their inputs differ"):
        library.check()


def test_measured_times_outrank_preference_at_equal_shapes_on_the_same_device():
    library = ImplementationLibrary(graph(functions=[implementation("a", "CPU"), implementation("b", "GPU")]))
    library.record("a", "/gpu:0", 10, "small")
    library.record("b", "/gpu:0", 500, "large")
    assert library.best("a", "GPU", "small") == library.best("a", "GPU") == "b"
    library.record("b", "/gpu:0", 20, "small")
    library.record("a", "/gpu:0", 900, "large")
    assert [library.best("b", "GPU", size) for size in ("small", "large")] == ["a", "b"]
    assert library.best("b", "CPU", "large") == "a"


def test_a_run_s_costs_choose_the_implementation():
    message, costs = recorded("function_library"), CostModel()
    costs.add(*load(*DATA.glob("tensorflow/function_library/run_metadata_?.pb")))
    times = {GPU: costs["net/PartitionedCall"].time.mean_ns, CPU: costs["net/PartitionedCall_1"].time.mean_ns}
    faster = min(times, key=times.get)
    for each in message.library.function:  # The slower one claims the device.
        each.attr["api_preferred_device"].s = b"TPU" if each.signature.name == faster else b"CPU"
    for options, expected in (({}, max(times, key=times.get)), ({"costs": costs}, faster)):
        result = selected(message, **options).graph
        assert {called_function(result[f"net/PartitionedCall{end}"]) for end in ("", "_1")} == {expected}


def test_a_default_device_serves_calls_without_one():
    message = graph(
        placeholder("x"), call("c", "a", "x"), functions=[implementation("a", "CPU"), implementation("b", "GPU")]
    )
    result = selected(message, parameters={"implementation_selector": {"device": "GPU"}})
    assert called_function(result.graph["c"]) == "b"


@pytest.mark.parametrize(("device", "position"), [("/gpu:0", 1), ("/device:TPU:0", 2)])
def test_a_device_index_becomes_the_position_of_its_case_s_device(device, position):
    index = node("index", "DeviceIndex", T=None, device_names=AttrValue(list={"s": [b"CPU", b"GPU"]}))
    result = optimized(node("case", "Case", "index", device=device), index, keep=["case", "out"])
    assert value_of(result) == position


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSTATS_CACHE_DIR", str(tmp_path / "cache"))


def slow(values):
    spin(MS)
    return values + 1


def chooser(*candidates, **options):
    chosen = interface(candidates[0], **{"budget_s": 0} | options)
    for each in candidates[1:]:
        chosen.implementation(each)
    return chosen


def test_the_faster_of_two_real_implementations_wins_at_each_size():
    @interface
    def convolve(signal, kernel):
        return np.convolve(signal, kernel)

    @convolve.implementation
    def by_fourier(signal, kernel):
        size = 2 * len(signal)
        return np.fft.irfft(np.fft.rfft(signal, size) * np.fft.rfft(kernel, size), size)[:-1]

    for size, expected in ((8, "convolve"), (1 << 13, "by_fourier")):
        signal, kernel = np.random.default_rng(0).normal(size=(2, size))
        np.testing.assert_allclose(convolve(signal, kernel), np.convolve(signal, kernel), atol=1e-8)
        assert convolve.choice(signal, kernel).name == expected
    assert convolve.equivalents() == ["by_fourier"] and convolve.equivalents("by_fourier") == ["convolve"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda values: values + 1.01, "3 of 3 elements differ"),
        (lambda values: (values + 1).astype("f4"), "float32 on CPU instead of numpy float64"),
        (lambda values: (values + 1)[None], r"shape \(1, 3\)"),
        (lambda values: values * np.nan, "nan instead of"),
        (lambda values: (values + 1, values), "2 values instead of 1"),
        (lambda values: np.add(values, 1, out=values), "arguments are not the same"),
    ],
)
def test_a_faster_candidate_that_disagrees_is_never_used(wrong, message):
    chosen, values = chooser(slow, wrong), np.zeros(3)
    with pytest.warns(Disagreement, match=message):
        assert chosen(values).tolist() == [1, 1, 1]
    assert chosen.choice(values).name == "slow" and not values.any()
    with pytest.raises(Disagreement, match=message):
        chosen.check(values)


def test_parameters_must_agree():
    for other in (lambda values, more: 0, lambda other_name: 0, lambda values=1: 0):
        with pytest.raises(TypeError, match=r"does not match slow\(values\)"):
            chooser(slow, other)


def test_trying_changes_neither_the_arguments_nor_the_random_state():
    def jitter(values, log, generator):
        values[::2] += np.random.rand() + random.random() + generator.random()
        log.append(values.strides)

    def outcome(work):
        np.random.seed(1), random.seed(1)
        values, log, generator = np.zeros(16)[::-2], [], np.random.default_rng(1)
        work(values, log, generator)
        return values.tolist(), log, np.random.rand(), random.random(), generator.random()

    assert outcome(chosen := chooser(jitter, functools.partial(jitter))) == outcome(jitter)
    assert len(chosen.choice(np.zeros(16)[::-2], [], np.random.default_rng()).times_ns) == 2


def test_errors_reach_the_caller_only_from_the_reference():
    def careful(values):
        return slow(values) if values.all() else 1 // 0

    chosen = chooser(careful, lambda values: values.no_such_method())
    with pytest.raises(ZeroDivisionError):
        chosen(np.zeros(2))
    assert "AttributeError" in chosen.choice(np.ones(2)).rejected["<lambda>"]


def test_a_trial_that_runs_out_of_memory_fails_no_call_and_is_not_remembered(tmp_path):
    def hungry(values, calls=[]):  # noqa: B006
        calls.append(1)
        return values + 1 if len(calls) == 1 else np.empty(1 << 50)

    for _ in ("while it is timed", "while it is checked"):
        chosen = chooser(slow, lambda values: hungry(values))
        assert chosen(np.zeros(1)) == 1 and "MemoryError" in chosen.choice(np.zeros(1)).rejected["<lambda>"]
    assert not (tmp_path / "cache").exists()


def test_one_pause_does_not_put_the_quickest_out():
    pauses = iter([0, 400 * MS])  # While it is checked, and when it is first timed.

    def paused(values):
        spin(next(pauses, 0))
        return values + 1

    assert chooser(slow, paused).choice(np.zeros(1)).name == "paused"


def test_without_a_measurement_the_preference_decides():
    for options, argument in (({"measure": False}, np.ones(2)), ({}, (each for each in "no copy"))):
        chosen = interface(lambda value: "reference", **options)
        chosen.implementation(lambda value: "gpu", device="cuda", name="gpu")
        chosen.implementation(lambda value: "cpu", device="/device:CPU:0", name="cpu")
        assert chosen(argument) == "cpu" and not chosen.choice(argument).times_ns


def test_methods_recursion_and_threads():
    class Sorter:
        @interface(budget_s=0)
        def sort(self, values):
            return sorted(values)

        @sort.implementation
        def by_selection(self, values):
            return values and [min(values), *self.sort([each for each in values if each > min(values)])]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(Sorter().sort, [[3, 1, 2]] * 8)) == [[1, 2, 3]] * 8


SCRIPT = """
import numpy as np, time
from stepstats.graph import interface
def pause(): time.sleep({pause})
@interface(budget_s=0)
def first(values): print("first"); time.sleep(0.01); return values
@first.implementation
def second(values): print("second"); pause(); return values
print(first.choice(np.ones(2)))
"""


def test_a_choice_is_shared_between_processes_and_lasts_until_a_helper_changes(tmp_path):
    def run(_=None):
        return run_python(tmp_path / "job.py").stdout.splitlines()

    (tmp_path / "job.py").write_text(SCRIPT.format(pause=0))
    with ThreadPoolExecutor(3) as pool:
        [choice] = {lines[-1] for lines in pool.map(run, range(3))}
    (tmp_path / "job.py").write_text("# Only a comment.\n" + SCRIPT.format(pause=0))
    assert run() == [choice] and "name='second'" in choice and len(os.listdir(tmp_path / "cache/choices")) == 1
    (tmp_path / "job.py").write_text(SCRIPT.format(pause=0.05))
    assert "name='first'" in run()[-1]


def test_the_fingerprint_sees_closures_defaults_and_wrapped_functions():
    def variants(scale):
        plain = lambda x: x * scale  # noqa: E731
        return [plain, lambda x, by=scale: x * by, functools.partial(slow, scale), functools.cache(plain)]

    first, same, other = ([fingerprint([each]) for each in variants(scale)] for scale in (2, 2, 3))
    assert first == same and len({*first, *other}) == 8


def test_a_damaged_or_unwritable_cache_costs_only_a_trial(tmp_path):
    def choose(**options):
        return chooser(slow, lambda values: values + 1, **options).choice(np.ones(2))

    first = choose()
    [file] = (tmp_path / "cache/choices").iterdir()
    assert choose() == first
    file.write_text('{"name": "gone", "times_ns": {}, "rejected": {}}')
    assert choose().name == "<lambda>" and "<lambda>" in file.read_text()
    with pytest.warns(UserWarning, match="for this run only"):
        assert choose(cache=file / "below").name == "<lambda>"


@pytest.fixture
def cupy_array(gpu, cupy, monkeypatch):
    """Adds arrays, waiting and random state to the stand-in."""

    class Device(contextlib.nullcontext):
        id = 0

    class Array(np.ndarray):
        device, get = Device(), np.ndarray.tolist

    state = ["the user's"]
    cupy.ndarray, cupy.__version__, cupy.cuda.is_available = Array, "14", lambda: True
    cupy.cuda.Stream.synchronize = cupy.cuda.Event.synchronize = lambda self: gpu.synchronize()
    cupy.cuda.runtime.getDeviceProperties = lambda index: {"name": b"H100"}
    cupy.random = SimpleNamespace(RandomState=str, get_random_state=lambda: state[-1], set_random_state=state.append)
    monkeypatch.setattr(arrays, "_BY_TYPE", {})
    yield np.ones(2).view(Array)
    assert state[-1] == "the user's"


def test_on_a_gpu_the_kernels_count_and_a_capture_is_left_alone(gpu, cupy, cupy_array):
    def quick_launch(values):
        gpu.kernel("long", 40 * MS)
        return values

    def quick_kernel(values):
        spin(MS // 2)
        gpu.kernel("short", MS)
        return values

    chosen = chooser(quick_launch, quick_kernel)
    with cupy.cuda.Stream() as cupy.standin.capturing:
        assert chosen.choice(cupy_array) == ("quick_launch", {}, {})
    cupy.standin.capturing = None
    choice = chosen.choice(cupy_array)
    assert choice.name == "quick_kernel" and choice.times_ns["quick_launch"] >= 39 * MS
