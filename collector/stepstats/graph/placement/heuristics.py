"""Quick ways to a first placement. Each gives a device to every group of nodes that must stay together."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from stepstats.graph.placement.problem import NO_TENSOR, Problem
from stepstats.graph.placement.schedule import Simulator

_UNPLACED = -1
_SHARE_FOR_COPIES = 0.6  # This is a share of the memory that weights leave free.


class Groups(NamedTuple):
    of_node: list[int]  # Numbered from 0.
    allowed: Sequence[Sequence[int]]  # The devices that each may have.


def on_one_device(groups: Groups, device: int) -> list[int]:
    return [device if device in allowed else allowed[0] for allowed in groups.allowed]


def _first_uses(problem: Problem, is_weight: list[bool]) -> list[int]:
    """The order of the program, but with each weight or constant, and what reads it out, just before its first user."""
    order, done = [], [False] * len(problem.names)
    for first in sorted(range(len(done)), key=is_weight.__getitem__):
        pending = [first]
        while pending:
            node = pending[-1]
            if waiting := [p for tensor in problem.reads[node] if not done[p := problem.producers[tensor]]]:
                pending += waiting
            elif not done[pending.pop()]:
                done[node] = True
                order.append(node)
    return order


def _weights(problem: Problem, groups: Groups) -> list[bool]:
    """Which nodes only hold or hand out a resident tensor. Their place is with whatever uses it."""
    found: list[bool] = []
    for node, reads in enumerate(problem.reads):
        if not reads:
            found.append(problem.resident[node] > 0)
        else:
            producer = problem.producers[reads[0]]
            found.append(len(reads) == 1 and found[producer] and groups.of_node[producer] == groups.of_node[node])
    return found


def by_earliest_finish(simulator: Simulator, groups: Groups, *, fill: float = 1, inertia: float = 0) -> list[int]:
    """List scheduling: the most urgent node goes where it would finish first, among the devices that have room.

    `fill` is the share of memory to use. With `inertia`, a node that leaves its largest input's device is also
    charged for sending its result back.
    """
    problem, slowness = simulator.problem, simulator.slowness
    latencies, ns_per_byte = simulator.latencies, simulator.ns_per_byte
    producers, sizes, repeats, group_of = problem.producers, problem.sizes, problem.repeats, groups.of_node
    is_weight, urgency = _weights(problem, groups), _urgency(simulator)
    ledger, chosen = _Ledger(simulator, groups, fill), [_UNPLACED] * len(groups.allowed)
    free_at, finishes = [0.0] * len(slowness), [0.0] * len(group_of)

    for node in sorted(range(len(group_of)), key=urgency.__getitem__, reverse=True):
        if is_weight[node] and any(problem.consumers[tensor] for tensor in problem.writes[node]):
            continue
        group, time = group_of[node], problem.times[node]
        joining = [group] if chosen[group] == _UNPLACED else []  # With the weights that it is the first to use.
        inputs, arrivals, anchor, largest = [], free_at, 0, -1
        for tensor in problem.reads[node]:
            producer = producers[tensor]
            if (home := chosen[group_of[producer]]) == _UNPLACED:
                joining += {group_of[producer]}.difference(joining)
                continue
            inputs.append((tensor, home))
            at, size, count = finishes[producer], sizes[tensor], repeats[tensor]
            arrivals = [
                there if (there := at + (latency + size * rate) * count) > other else other
                for latency, rate, other in zip(latencies[home], ns_per_byte[home], arrivals, strict=True)
            ]
            if size > largest:
                anchor, largest = home, size

        candidates = groups.allowed[group] if chosen[group] == _UNPLACED else (chosen[group],)
        if ledger.is_limited:
            candidates = ledger.roomiest(node, joining, inputs, candidates)
        back, made = inertia if inputs else 0, sizes[problem.writes[node][0]] if problem.writes[node] else 0
        best, soonest, latency_back, rate_back = candidates[0], math.inf, latencies[anchor], ns_per_byte[anchor]
        for device in candidates:
            finish = (
                arrivals[device] + time * slowness[device] + back * (latency_back[device] + made * rate_back[device])
            )
            if finish < soonest:
                best, soonest = device, finish

        finishes[node] = free_at[best] = arrivals[best] + time * slowness[best]
        for each in joining:
            chosen[each] = best if best in groups.allowed[each] else groups.allowed[each][0]
        if ledger.is_limited:
            ledger.run(node, best, joining, chosen)
    return [
        allowed[0] if device == _UNPLACED else device for device, allowed in zip(chosen, groups.allowed, strict=True)
    ]


class _Ledger:
    """An estimate of each device's free memory, as nodes are placed one after another.

    A weight, and what is computed from weights alone, is sent as the step begins, so such tensors never make room
    for each other. Their copies are rationed over the whole graph, lest the first nodes use up what the last need.
    """

    def __init__(self, simulator: Simulator, groups: Groups, fill: float) -> None:
        self._problem = problem = simulator.problem
        self._room = [capacity * fill for capacity in simulator.capacities]
        self.is_limited = min(self._room) < math.inf
        self._group_of, self._is_early = groups.of_node, _early_tensors(problem) if self.is_limited else []
        self._group_bytes = [0] * len(groups.allowed)
        for group, size in zip(groups.of_node, problem.resident, strict=True):
            self._group_bytes[group] += size
        self._held = problem.own_sizes.copy()  # We count as if each view took over the memory of its base.
        for tensor, base in enumerate(problem.bases):
            if base != NO_TENSOR:
                self._held[tensor] = self._held[base]
        self._readers = list(map(len, problem.consumers))
        self._copies: dict[int, set[int]] = {}
        fixed = sum(problem.resident) + sum(itertools.compress(problem.own_sizes, self._is_early))
        spare = max(sum(self._room) - fixed, 0) * _SHARE_FOR_COPIES
        self._ration, self._allowance = spare / len(problem.names), spare / 10

    def roomiest(
        self, node: int, joining: list[int], inputs: list[tuple[int, int]], candidates: Sequence[int]
    ) -> Sequence[int]:
        """The devices with room for it, or else those that lack the least. `inputs` are tensors and their homes."""
        problem, room = self._problem, self._room
        need = problem.temporary[node] + sum(map(self._held.__getitem__, problem.writes[node]))
        need += sum(map(self._group_bytes.__getitem__, joining))
        is_rationed = self._allowance < 0 and any(self._is_early[tensor] for tensor, _ in inputs)
        if not is_rationed and need + sum(map(problem.sizes.__getitem__, problem.reads[node])) <= min(room):
            return candidates
        present, early = [0] * len(room), [0] * len(room)  # Bytes that need not be fetched.
        for tensor, home in inputs:
            need += (size := problem.sizes[tensor])
            for device in (home, *self._copies.get(tensor, ())):
                present[device] += size
                early[device] += size * self._is_early[tensor]
        if is_rationed:
            most = max(map(early.__getitem__, candidates))
            candidates = [device for device in candidates if early[device] == most]
        spaces = [room[device] + present[device] for device in candidates]
        enough = min(need, max(spaces))
        return [device for device, space in zip(candidates, spaces, strict=True) if space >= enough]

    def run(self, node: int, device: int, joined: list[int], chosen: list[int]) -> None:
        problem, room, readers = self._problem, self._room, self._readers
        self._allowance += self._ration
        for group in joined:
            room[chosen[group]] -= self._group_bytes[group]
        for tensor in problem.writes[node]:
            room[device] -= self._held[tensor] if readers[tensor] else 0
        for tensor in problem.reads[node]:
            home, size = chosen[self._group_of[problem.producers[tensor]]], problem.sizes[tensor]
            if home != device and device not in self._copies.setdefault(tensor, set()):
                self._copies[tensor].add(device)
                room[device] -= size
                self._allowance -= size if self._is_early[tensor] else 0
            readers[tensor] -= 1
            if not readers[tensor] and not self._is_early[tensor]:
                room[home] += self._held[tensor]
                for other in self._copies.pop(tensor, ()):
                    room[other] += size


def _early_tensors(problem: Problem) -> list[bool]:
    """Return whether each tensor can be made as the step begins, but is needed only much later."""
    depths, producers = [0] * len(problem.names), problem.producers
    for node, reads in enumerate(problem.reads):
        for tensor in reads:
            if depths[producers[tensor]] >= depths[node]:
                depths[node] = depths[producers[tensor]] + 1
    beginning = max(depths) / 20
    return [
        depths[producer] <= beginning and (not depths[producer] or any(depths[each] > beginning for each in consumers))
        for producer, consumers in zip(producers, problem.consumers, strict=True)
    ]


def _urgency(simulator: Simulator) -> list[float]:
    """The longest way from each node's start to the end of the step, with transfers at their mean cost."""
    problem, pairs = simulator.problem, len(simulator.slowness) ** 2
    latency, rate = sum(map(sum, simulator.latencies)) / pairs, sum(map(sum, simulator.ns_per_byte)) / pairs
    slowness, urgency = sum(simulator.slowness) / len(simulator.slowness), [0.0] * len(problem.times)
    for node in reversed(range(len(urgency))):
        urgency[node] += problem.times[node] * slowness
        for tensor in problem.reads[node]:
            way, producer = urgency[node] + latency + problem.sizes[tensor] * rate, problem.producers[tensor]
            if way > urgency[producer]:
                urgency[producer] = way
    return urgency


def in_stretches(simulator: Simulator, groups: Groups, devices: Sequence[int]) -> list[int]:
    """Give each device one stretch of the forward pass, in proportion to its memory. This suits tight memory.

    The forward pass ends where the last weight is first used. Each later node joins the weight that it reads, or
    else its oldest input, so that backward work returns to where its activations are.
    """
    problem = simulator.problem
    is_weight = _weights(problem, groups)
    order = _first_uses(problem, is_weight)
    used_weights = (
        i for i, n in enumerate(order) if is_weight[n] and any(problem.consumers[t] for t in problem.writes[n])
    )
    end = max(used_weights, default=len(order)) + 2
    loads = [problem.resident[node] + sum(problem.own_sizes[t] for t in problem.writes[node]) for node in order[:end]]
    total = sum(loads) or 1
    capacities = [min(simulator.capacities[device], total) for device in devices]
    scale, chosen = total / (sum(capacities) or 1), [_UNPLACED] * len(groups.allowed)

    def put(node: int, device: int) -> None:
        if chosen[group := groups.of_node[node]] == _UNPLACED:
            chosen[group] = device if device in groups.allowed[group] else groups.allowed[group][0]

    stretch, room, follows_weight = 0, capacities[0] * scale, False
    for node, load in zip(order, loads, strict=False):
        while not follows_weight and load / 2 > room and stretch + 1 < len(devices):
            stretch += 1
            room += capacities[stretch] * scale
        room, follows_weight = room - load, is_weight[node]
        put(node, devices[stretch])
    for node in order[end:]:
        largest = max((problem.sizes[tensor] for tensor in problem.reads[node]), default=0)
        inputs = [problem.producers[tensor] for tensor in problem.reads[node] if 4 * problem.sizes[tensor] >= largest]
        leader = min(inputs, key=lambda producer: (not is_weight[producer], producer), default=None)
        put(node, devices[stretch] if leader is None else chosen[groups.of_node[leader]])
    return chosen
