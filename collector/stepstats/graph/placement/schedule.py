"""Plays one step on a placement, for its time and each device's peak of memory.

A device runs one node at a time, in the order in which they become ready. A tensor goes once to each device that
needs it, as soon as it is made, and transfers delay neither nodes nor each other.
"""

import heapq
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from stepstats.graph.placement.cluster import Cluster
from stepstats.graph.placement.problem import NO_TENSOR, Problem


class Schedule(NamedTuple):
    devices: Sequence[int]
    starts: list[float]
    finishes: list[float]
    step_ns: float


class Simulator:
    def __init__(self, problem: Problem, cluster: Cluster) -> None:
        self.problem, self.capacities = problem, cluster.capacities
        self.slowness = [1 / device.speed for device in cluster.devices]
        indices = range(len(cluster.devices))
        links = [[cluster.link_between(a, b) for b in indices] for a in indices]
        self.latencies = [
            [0 if a == b else link.latency_ns for b, link in enumerate(row)] for a, row in enumerate(links)
        ]
        self.ns_per_byte = [
            [0 if a == b else 1e9 / link.bytes_per_second for b, link in enumerate(row)] for a, row in enumerate(links)
        ]
        self._input_counts = list(map(len, problem.reads))
        self._sources = [(0.0, node) for node, count in enumerate(self._input_counts) if not count]

    def run(self, devices: Sequence[int]) -> Schedule:
        problem, slowness, latencies, ns_per_byte = self.problem, self.slowness, self.latencies, self.ns_per_byte
        times, writes, consumers = problem.times, problem.writes, problem.consumers
        sizes, repeats, push, pop = problem.sizes, problem.repeats, heapq.heappush, heapq.heappop
        waiting, queue = self._input_counts.copy(), self._sources.copy()
        starts, finishes, free_at = [0.0] * len(times), [0.0] * len(times), [0.0] * len(slowness)
        while queue:
            start, node = pop(queue)
            device = devices[node]
            if free_at[device] > start:
                start = starts[node] = free_at[device]
            finish = finishes[node] = free_at[device] = start + times[node] * slowness[device]
            for tensor in writes[node]:
                for consumer in consumers[tensor]:
                    arrival = finish
                    if (target := devices[consumer]) != device:
                        once = latencies[device][target] + sizes[tensor] * ns_per_byte[device][target]
                        arrival += once * repeats[tensor]
                    if arrival > starts[consumer]:
                        starts[consumer] = arrival
                    waiting[consumer] -= 1
                    if not waiting[consumer]:
                        push(queue, (starts[consumer], consumer))
        return Schedule(devices, starts, finishes, max(free_at))

    def peaks(self, schedule: Schedule) -> list[int]:
        """A tensor takes memory until its last reader on that device has finished, and its last copy has arrived."""
        problem, (devices, starts, finishes, _) = self.problem, schedule
        count = len(self.slowness)
        resident = [0] * count
        # By device, flat lists of when, how much, and when it is given back.
        blocks: list[list[float]] = [[] for _ in range(count)]
        for node, (device, held, size) in enumerate(zip(devices, problem.resident, problem.temporary, strict=True)):
            resident[device] += held
            if size:
                blocks[device] += starts[node], size, finishes[node]

        viewed: dict[int, dict[int, float]] = {}  # Until when views of a tensor keep it alive, by device.
        columns = range(len(problem.sizes)), problem.producers, problem.consumers, problem.sizes, problem.own_sizes
        for tensor, producer, consumers, size, own_size in zip(*map(reversed, columns), strict=True):
            home, made, needed = devices[producer], finishes[producer], viewed.pop(tensor, {})
            for consumer in consumers:
                if finishes[consumer] > needed.get(devices[consumer], 0):
                    needed[devices[consumer]] = finishes[consumer]
            end = needed.pop(home, made)
            for device, until in needed.items():
                blocks[device] += made, size, until
                if (arrival := made + self.latencies[home][device] + size * self.ns_per_byte[home][device]) > end:
                    end = arrival
            if own_size:
                blocks[home] += starts[producer], own_size, end
            elif (base := problem.bases[tensor]) != NO_TENSOR:
                ends = viewed.setdefault(base, {})
                ends[home] = max(end, ends.get(home, 0))
        return [held + _most_at_once(each) for held, each in zip(resident, blocks, strict=True)]

    def excess(self, peaks: Sequence[int]) -> float:
        """Bytes over the devices' memory, in all."""
        return sum(max(peak - capacity, 0) for peak, capacity in zip(peaks, self.capacities, strict=True))


def _most_at_once(blocks: list[float]) -> int:
    sizes = blocks[1::3]
    # The sort is stable, so at any one moment memory is given back before it is taken.
    times, changes = blocks[2::3] + blocks[::3], [*map(operator.neg, sizes), *sizes]
    order = sorted(range(len(times)), key=times.__getitem__)
    return int(max(itertools.accumulate(map(changes.__getitem__, order), initial=0)))
