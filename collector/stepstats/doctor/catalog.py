"""Every check, the most important first: a deadline or a lost machine then costs the least."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stepstats.doctor import collector_checks as collector
from stepstats.doctor import cupti_checks as cupti
from stepstats.doctor import framework_checks as frameworks


class Check(NamedTuple):
    function: Callable[[Path], None]  # It is given an empty folder.
    framework: str | None = None
    needs_gpu: bool = True
    timeout_seconds: int = 30
    is_slow: bool = False  # It runs only when named, or with --all.

    @property
    def name(self) -> str:
        return self.function.__name__


_IN_ORDER = [
    Check(cupti.records_in_flight_arrive_after_disabling),
    Check(cupti.subscribing_can_be_repeated),
    Check(cupti.graph_kernels_carry_the_launch_id),
    Check(cupti.flushing_during_a_capture_is_safe),
    Check(collector.cpu_steps_are_saved_and_read_back, needs_gpu=False),
    Check(collector.kernels_have_their_length_node_and_stream),
    Check(collector.steps_never_wait_for_the_gpu),
    Check(collector.graphs_outlive_the_collector),
    Check(cupti.launch_records_replace_a_subscription),
    Check(cupti.the_clock_is_registered_once),
    Check(cupti.streams_have_the_numbers_of_their_records),
    Check(frameworks.torch_run_gives_the_step_time, "torch", needs_gpu=False, timeout_seconds=90),
    Check(frameworks.torch_eager_kernels_have_modules, "torch", timeout_seconds=60),
    Check(frameworks.torch_events_time_steps_and_nodes, "torch", timeout_seconds=60),
    Check(frameworks.torch_graph_replays_keep_their_modules, "torch", timeout_seconds=60),
    Check(frameworks.torch_profiler_and_stepstats_take_turns, "torch", timeout_seconds=60),
    Check(frameworks.cupy_kernels_have_lines, "cupy", timeout_seconds=60),
    Check(frameworks.cupy_events_time_steps_and_nodes, "cupy"),
    Check(frameworks.cupy_copies_and_memory_have_their_sizes, "cupy"),
    Check(frameworks.jax_kernels_have_scopes, "jax", timeout_seconds=60),
    Check(collector.nvml_knows_the_gpu),
    Check(collector.full_buffers_lose_a_known_count),
    Check(frameworks.torch_compiled_kernels_have_modules, "torch", timeout_seconds=150, is_slow=True),
    Check(frameworks.torch_compiled_graphs_keep_their_modules, "torch", timeout_seconds=150, is_slow=True),
    Check(frameworks.torch_detaching_survives_loader_threads, "torch", timeout_seconds=90, is_slow=True),
]
CHECKS = {check.name: check for check in _IN_ORDER}
