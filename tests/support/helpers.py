import os
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
MS, MIB = 1_000_000, 1 << 20


def spin(nanoseconds):
    end = time.monotonic_ns() + nanoseconds
    while time.monotonic_ns() < end:
        pass


def environment(**extra):
    paths = filter(None, (str(ROOT / "collector"), str(ROOT), os.environ.get("PYTHONPATH")))
    # The tests start hundreds of processes, which should not each compile the package.
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "COLUMNS": "100", "PYTHONDONTWRITEBYTECODE": ""} | extra


def run_python(*arguments, check=True, **variables):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)


def stepstats(*arguments, **options):
    return run_python("-m", "stepstats", *arguments, **options)


def in_threads(count, work):
    """Runs work(index) in threads named worker-INDEX that are all alive at once."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait()
        work(index)
        barrier.wait(60)

    threads = [threading.Thread(target=run, args=(i,), name=f"worker-{i}") for i in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def node_names(trace, table):
    return [trace.names.nodes[node].name for node in table["node"]]


def span_counts(trace):
    return Counter(node_names(trace, trace.spans))


def kernel_owners(trace):
    """(kernel, node, step) for each device event, sorted."""
    events = trace.device_events
    kernels = [trace.names.strings[name] for name in events["name"]]
    return sorted(zip(kernels, node_names(trace, events), events["step"].tolist(), strict=True))


def records_by_device(step_stats):
    return {entry.device: list(entry.node_stats) for entry in step_stats.dev_stats}


def records_by_name(step_stats):
    return {record.node_name: record for entry in step_stats.dev_stats for record in entry.node_stats}
