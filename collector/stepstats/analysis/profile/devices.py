"""The devices that each node ran on."""

import itertools

import numpy as np

from stepstats.analysis.profile.nodes import NONE
from stepstats.analysis.profile.records import Records
from stepstats.analysis.profile.steps import is_tensorflows
from stepstats.trace.devices import device_name, task_name
from stepstats.trace.table import Array


class Devices:
    def __init__(self) -> None:
        self._names: dict[str, int] = {}
        self._finished: list[Array] = []  # For each process, pairs of a node and a device, in order of appearance.
        self._pairs: Array = np.empty((0, 2), np.int32)
        self._fallback = NONE

    def add(self, records: Records) -> None:
        ids = np.array([self._names.setdefault(name, len(self._names)) for name in records.devices])
        pairs = np.stack((records.number_of, ids[records.device_of]), axis=1)[records.number_of != NONE]
        pairs = np.concatenate((self._pairs, pairs), dtype=np.int32)
        self._pairs = pairs[np.sort(np.unique(pairs.view(np.int64), return_index=True)[1])]
        if not is_tensorflows(records.trace):
            self._fallback = self._names.get(device_name(task_name(records.trace.process.rank), -1).lower(), NONE)

    def finish_process(self) -> None:
        """One of our nodes is on the CPU only if no batch has kernels of it."""
        nodes, devices = self._pairs.T
        is_elsewhere = np.isin(nodes, nodes[devices != self._fallback])
        self._finished.append(self._pairs[(devices != self._fallback) | ~is_elsewhere])
        self._pairs, self._fallback = self._pairs[:0], NONE

    def of_nodes(self, count: int) -> list[tuple[str, ...]]:
        nodes, devices = np.concatenate([self._pairs, *self._finished]).T
        order = np.argsort(nodes, kind="stable")
        bounds, names = np.searchsorted(nodes[order], np.arange(count + 1)).tolist(), list(self._names)
        in_order = [names[device] for device in devices[order].tolist()]
        return [tuple(dict.fromkeys(in_order[start:end])) for start, end in itertools.pairwise(bounds)]
