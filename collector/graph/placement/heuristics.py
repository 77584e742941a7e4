"""Quick ways to a first placement. Each gives a device to every group of nodes that must stay together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from collector.graph.placement.problem import NO_TENSOR, Problem
from collector.graph.placement.schedule import Simulator

_UNPLACED = -1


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
    chosen, group_bytes = [_UNPLACED] * len(groups.allowed), [0] * len(groups.allowed)
    for group, size in zip(group_of, problem.resident, strict=True):
        group_bytes[group] += size
    held = _held_bytes(problem)
    room, free_at = [capacity * fill for capacity in simulator.capacities], [0.0] * len(slowness)
    finishes, readers = [0.0] * len(group_of), list(map(len, problem.consumers))
    copies: dict[int, set[int]] = {}

    for node in sorted(range(len(group_of)), key=urgency.__getitem__, reverse=True):
        if is_weight[node] and any(problem.consumers[tensor] for tensor in problem.writes[node]):
            continue
        group, reads, time = group_of[node], problem.reads[node], problem.times[node]
        joining = {each for each in (group, *[group_of[producers[t]] for t in reads]) if chosen[each] == _UNPLACED}
        inputs = [(t, home) for t in reads if (home := chosen[group_of[producers[t]]]) != _UNPLACED]
        made = sum([held[tensor] for tensor in problem.writes[node]])
        need = made + problem.temporary[node] + sum([group_bytes[each] for each in joining])
        most = need + sum([sizes[tensor] for tensor in reads])
        arrivals = free_at
        for tensor, home in inputs:
            at, size, count = finishes[producers[tensor]], sizes[tensor], repeats[tensor]
            arrivals = [
                there if (there := at + (latency + size * rate) * count) > other else other
                for latency, rate, other in zip(latencies[home], ns_per_byte[home], arrivals, strict=True)
            ]
        anchor = max(inputs, key=lambda each: sizes[each[0]])[1] if inertia and inputs else _UNPLACED

        best, least_excess, soonest = _UNPLACED, math.inf, math.inf
        for device in groups.allowed[group] if group in joining else (chosen[group],):
            finish, excess = arrivals[device] + time * slowness[device], 0.0
            if anchor != _UNPLACED:
                finish += inertia * (latencies[device][anchor] + made * ns_per_byte[device][anchor])
            if most > room[device]:
                fetched = sum(sizes[t] for t, home in inputs if home != device and device not in copies.get(t, ()))
                excess = max(need + fetched - room[device], 0)
            if excess < least_excess or (excess == least_excess and finish < soonest):
                best, least_excess, soonest = device, excess, finish

        finishes[node] = free_at[best] = arrivals[best] + time * slowness[best]
        for each in joining:
            chosen[each] = best if best in groups.allowed[each] else groups.allowed[each][0]
            room[chosen[each]] -= group_bytes[each]
        room[best] -= sum([held[tensor] for tensor in problem.writes[node] if readers[tensor]])
        for tensor in reads:
            home = chosen[group_of[producers[tensor]]]
            if home != best and best not in copies.setdefault(tensor, set()):
                copies[tensor].add(best)
                room[best] -= sizes[tensor]
            readers[tensor] -= 1
            if not readers[tensor]:
                room[home] += held[tensor]
                for device in copies.pop(tensor, ()):
                    room[device] += sizes[tensor]
    return [
        allowed[0] if device == _UNPLACED else device for device, allowed in zip(chosen, groups.allowed, strict=True)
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


def _held_bytes(problem: Problem) -> list[int]:
    """As if each view took over the memory of its base."""
    held = problem.own_sizes.copy()
    for tensor, base in enumerate(problem.bases):
        if base != NO_TENSOR:
            held[tensor] = held[base]
    return held


def in_stretches(simulator: Simulator, groups: Groups, devices: Sequence[int]) -> list[int]:
    """For when memory decides: each device gets one stretch of the forward pass, in proportion to its memory.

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
