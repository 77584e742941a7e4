"""Jobs that can really be changed, for checking predictions. scripts/check_prediction.py runs them too."""

import contextlib
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from stepstats import StepStatsCollector
from stepstats.trace.model import Level, NodeInfo, Phase
from tests.support.drawn_traces import Drawing
from tests.support.recordings import Recording


class Unrecorded:
    iterate = staticmethod(iter)
    step = node = staticmethod(contextlib.nullcontext)


def run(job, steps, change, **settings):
    """The job's trace, and by a clock of our own the median step time of a copy of it that has the change.

    The two take turns, step by step, so that a change in the machine's speed falls on both alike.
    """
    changed, times = job(Unrecorded, steps, **settings | change), []
    with StepStatsCollector() as stats:
        for _ in job(stats, steps, **settings):
            start = time.perf_counter_ns()
            next(changed)
            times.append(time.perf_counter_ns() - start)
    changed.close()
    trace = stats.trace()
    trace.steps["turn_end"] = trace.steps["end"]  # What ran between its steps was the copy, and no part of this job.
    return trace, statistics.median(times[2:])


def loader(steps, seconds, sleep, batch=None):
    for _ in range(steps):
        if seconds:
            sleep(seconds)
        yield batch


def chain(stats, steps, load=0.02, encoder=0.04, sleep=time.sleep):
    for _ in stats.iterate(loader(steps, load, sleep)):
        with stats.step(), stats.node("model"):
            with stats.node("encoder"):
                sleep(encoder)
            with stats.node("head"):
                sleep(0.01)
        yield


def branches(stats, steps, left=0.06, right=0.04):
    """Two threads at once, so the slower sets the pace."""

    def work(name, seconds):
        with stats.node(name):
            time.sleep(seconds)

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for _ in range(steps):
            with stats.step():
                futures = first.submit(work, "left", left), second.submit(work, "right", right)
                for future in futures:
                    future.result()
                work("merge", 0.01)
            yield


def pytorch(stats, steps, load=0.02, repeats=8):
    """`heavy` applies one layer several times, so half as many make it twice as fast, forward and backward."""
    import torch

    class Heavy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(384, 384)

        def forward(self, x):
            for _ in range(repeats):
                x = x + self.layer(x).tanh()
            return x

    torch.set_num_threads(1)
    model = torch.nn.Sequential()
    model.add_module("light", torch.nn.Sequential(*(torch.nn.LayerNorm(384) for _ in range(20))))
    model.add_module("heavy", Heavy())
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for batch in stats.iterate(loader(steps, load, time.sleep, torch.randn(256, 384))):
        with stats.step():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        yield


class SlowSamples:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.06)
        return index


def with_workers(seconds, steps=24):
    """A DataLoader's two workers make a batch in 30 ms. Gives the trace, and the mean step by a clock of our own.

    It cannot take turns with a copy: its workers would go on in the meantime.
    """
    import torch

    times = []
    with StepStatsCollector(level="steps") as stats:
        for _ in itertools.islice(torch.utils.data.DataLoader(SlowSamples(), num_workers=2), steps + 1):
            times.append(time.perf_counter_ns())
            with stats.step(), stats.node("net"):
                time.sleep(seconds)
    return stats.trace(), (times[-1] - times[0]) / steps


def gpt_graph():
    """The eager step of the H100 recording as a trace, and two lists of times for the replays of its CUDA graph.

    The first is on the GPU, and the second from before the graph's launch until the host had synchronised.
    """
    recording = Recording("gpt_graph")
    eager, _, *replays = recording.host["steps"]
    drawing = Drawing()

    def micros(time):
        return (time - eager["start"]) / 1000

    drawing.step(0, micros(eager["synced"]), level=Level.OPS)
    rows = {}
    for index, span in enumerate(recording.host["spans"]):
        if eager["start"] <= span["start"] <= eager["synced"]:
            is_backward = span["autograd_node"] is not None
            node = NodeInfo(
                f"{span['module']}/{span['name']}", span["name"], within="", phase=Phase.BACKWARD * is_backward
            )
            rows[index] = drawing.span(node, micros(span["start"]), micros(span["end"]), thread=1 + is_backward)
    for record in recording.records_of(eager):
        times = record["start"], record["end"], recording.launches[record["correlation"]]["start"]
        span = rows.get(recording.span_of(record), -1)
        drawing.kernel(recording.kernel_name(record), *map(micros, times), span, stream=record["stream"])
    on_gpu = [
        max(record["end"] for record in records) - min(record["start"] for record in records)
        for records in map(recording.records_of, replays)
    ]
    return drawing.trace, on_gpu, [step["synced"] - step["start"] for step in replays]
