"""CuPy's kernels, named for the lines that launched them."""

import inspect
import sys

from stepstats import StepStatsCollector, summarize
from tests.support.helpers import kernel_owners, spin


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def test_kernels_get_function_and_line_in_ops_and_kernels_steps(cupy, gpu, monkeypatch):
    for module in ("tests.standins.cupy", "tests.standins.gpu"):  # Their frames stand for CuPy's own.
        monkeypatch.setitem(vars(sys.modules[module]), "__name__", "cupy.standin")
    add, scale = cupy.RawKernel("", "add"), cupy.RawKernel("", "scale")
    grid = cupy.get_default_memory_pool().malloc(1024)

    def relax():
        add((1,), (1,), (1000,))
        spin(1000)
        return scale((1,), (1,), (2000,))

    with StepStatsCollector(level="kernels") as stats:
        for _ in range(5):
            with stats.step():
                relax(), add((1,), (1,), (500,))  # mixed
                with stats.node("named"):
                    relax()
            gpu.synchronize()
    assert sys.gettrace() is None and sys._getframe().f_trace is None and grid

    test = test_kernels_get_function_and_line_in_ops_and_kernels_steps
    expected = [
        ("add", f"{test.__name__}.relax/line {line_of(relax, 'add(')}"),
        ("scale", f"{test.__name__}.relax/line {line_of(relax, 'scale(')}"),
        ("add", f"{test.__name__}/line {line_of(test, '# mixed')}"),
        ("add", "named"),
        ("scale", "named"),
    ]
    trace = stats.trace()
    assert trace.steps["level"].tolist() == [1, 1, 2, 1, 1]
    assert kernel_owners(trace) == sorted((*each, step) for each in expected for step in range(5))
    [stack] = {trace.names.stacks[node.stack] for node in trace.names.nodes if node.name == expected[0][1]}
    assert [(line.file, line.line) for line in stack[-2:]] == [
        (__file__, line_of(test, "# mixed")),
        (__file__, line_of(relax, "add(")),
    ]
    assert summarize(trace).unattributed_ns == 0


def test_a_debugger_keeps_its_hook(cupy, caplog):
    grid = cupy.get_default_memory_pool().malloc(1024)
    previous, debugger = sys.gettrace(), lambda *_: None
    sys.settrace(debugger)
    try:
        with StepStatsCollector(level="ops") as stats, stats.step():
            assert sys.gettrace() is debugger and grid
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)
    assert "a debugger or coverage tool" in caplog.text


def test_a_program_that_does_not_use_cupy_is_not_traced_and_keeps_its_level(cupy, gpu):
    with StepStatsCollector(level="kernels") as stats:
        for _ in range(5):
            with stats.step() as step:
                gpu.kernel()
                assert step.level == "kernels"
        with stats.step("ops"):
            assert sys.gettrace() is None
