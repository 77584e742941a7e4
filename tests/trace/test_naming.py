"""Learned naming: real H100 steps and made-up ones, played through the stand-in, the log and the reader."""

import gzip
import itertools
import re
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepstats import StepStatsCollector, clock, load, summarize
from stepstats.formats.runlog.rows import DTYPES, PACKERS, Section
from stepstats.frameworks.hlo import read_program
from stepstats.frameworks.phases import PhaseTimer
from stepstats.record.framework_host import FrameworkHost
from stepstats.record.schedule import Schedule
from stepstats.trace.alignment import Tokens, align
from stepstats.trace.captures import kind_of_kernel, match_capture
from stepstats.trace.kernel_maps import ObservedOps
from stepstats.trace.model import Capture, DeviceKind, NodeInfo, Phase
from stepstats.trace.ops.jax_names import scope_of
from stepstats.trace.programs import match_programs
from stepstats.trace.table import Table
from tests.support.helpers import DATA, node_names
from tests.support.recordings import Recording

OPS = np.dtype([("start", "i8"), ("end", "i8"), ("ident", "u4"), ("node", "i8")])


def play(stats, launches, level="kernels", module_of=None):
    """One step, with us as the framework. `launches` are (owner, phase, function). With `module_of`, it has marks."""
    recorder, timer, ops, marks = stats._recorder, PhaseTimer(), [], []
    ident = threading.get_ident() & 0xFFFFFFFF
    with stats.step(level) as step:
        for owner, phase, launch in launches:
            modules = (module,) if module_of and (module := module_of(owner)) else ()
            mark = NodeInfo(f"{modules[0]}/*", within="", phase=phase, modules=modules) if modules else None
            marks.append((clock.now(), step.number, recorder.journal.node_id(mark) if mark else 0, ident))
            timer.enter(phase, start := clock.now())
            launch()
            timer.leave(end := clock.now())
            if step.level == "ops" and owner:
                info = NodeInfo(owner, owner.rpartition("/")[2], within="", phase=phase, modules=modules)
                node = recorder.journal.node_id(info)
                ops.append((start, end, ident, node))
                recorder.spans.extend(PACKERS[Section.SPANS](start, end, 0, step.number, node, step._step.thread, 0))
        for row in timer.table(step.number).rows("start", "end", "own_ns", "phase"):
            recorder.journal.add(Section.PHASES, PACKERS[Section.PHASES](*row[:3], step.number, row[3]))
        marks = np.array([*marks, (clock.now(), step.number, 0, ident)] if module_of else [], DTYPES[Section.MARKS])
        recorder.journal.add(Section.MARKS, marks.tobytes())
        if step.level == "ops":
            marked = Table.view_of(marks) if module_of else None
            observed_ops = ObservedOps(Table.from_tuples(OPS, ops), timer.table(step.number), marked)
            FrameworkHost(recorder).learn_names(step.number, observed_ops)
    return step.level


def names_in_step(trace, number):
    events = trace.device_events.take(trace.device_events["step"] == number)
    return node_names(trace, events.take(np.lexsort((events["start"], events["correlation"]))))


def recorded_launches(recording, gpu, step, *, with_phases=True):
    """Each op is named for its module, its autograd node and itself."""
    launches, has_run_backward = [], False
    for _, group in itertools.groupby(recording.records_of(step), lambda record: record["correlation"]):
        records, owner, phase = list(group), None, Phase.OTHER
        if (index := recording.span_of(records[0])) >= 0:
            span = recording.host["spans"][index]
            has_run_backward |= span["autograd_node"] is not None
            phase = Phase.BACKWARD if span["autograd_node"] else Phase.OPTIMIZER if has_run_backward else Phase.FORWARD
            home = "optimizer" if phase is Phase.OPTIMIZER else (span["module"] or "").replace(".", "/")
            owner = "/".join(filter(None, (home, span["autograd_node"], span["name"])))
        launch = lambda records=records: recording.launch(gpu, records)  # noqa: E731
        launches.append((owner, phase if with_phases else Phase.OTHER, launch))
    return launches


@pytest.mark.parametrize(("name", "observed", "named"), [("gpt_eager", 0, [2, 3, 4, 5]), ("gpt_graph", 0, [2, 3, 4])])
def test_device_only_steps_and_graph_replays_are_all_named_from_one_observed_step(gpu, tmp_path, name, observed, named):
    recording = Recording(name)
    steps = recording.host["steps"]
    kernel_map = recorded_launches(recording, gpu, steps[observed], with_phases=False)
    with StepStatsCollector(tmp_path, level="steps") as stats:
        play(stats, kernel_map, "ops")
        for index in named:
            play(stats, recorded_launches(recording, gpu, steps[index], with_phases=False))

    truth = [owner for owner, _, _ in kernel_map]
    assert len(truth) >= 195 and all(truth)
    for trace in (stats.trace(), *load(tmp_path)):
        assert [names_in_step(trace, number + 1) for number in range(len(named))] == [truth] * len(named)
        assert (trace.device_events["learned"] == (trace.device_events["step"] > 0)).all()
    assert summarize(stats.trace()).unattributed_ns == 0


@pytest.fixture(scope="module")
def llama():
    recording = Recording("llama_lengths")
    spans = {id(record): recording.span_of(record) for record in recording.device_records}
    recording.span_of = lambda record: spans[id(record)]
    return recording


@pytest.mark.parametrize("observed", range(7))
@pytest.mark.slow
def test_one_llama_step_names_those_of_other_lengths_and_none_wrongly(gpu, llama, observed):
    steps = llama.host["steps"]
    launches = [recorded_launches(llama, gpu, step) for step in steps]
    others = [index for index in range(len(steps)) if index != observed]
    with StepStatsCollector(level="steps") as stats:
        play(stats, launches[observed], "ops")
        for index in others:
            play(stats, launches[index])

    shares = []
    for number, index in enumerate(others, 1):
        times = np.array([record["end"] - record["start"] for record in llama.records_of(steps[index])])
        pairs = list(zip(names_in_step(stats.trace(), number), launches[index], strict=True))
        assert [(name, truth) for name, (truth, _, _) in pairs if name and not fits(name, truth)] == []
        # A step that ran no optimizer cannot teach its ops, but the phase still says whose they are.
        is_named = [name == truth or name == "optimizer/*" for name, (truth, _, _) in pairs]
        shares.append(times[is_named].sum() / times.sum())
    assert np.mean(shares) >= 0.9


def module_of(owner):
    """Of a name from recorded_launches()."""
    parts = itertools.takewhile(
        lambda part: not re.search(r"Backward|::|\.|^optimizer$", part), (owner or "").split("/")
    )
    return "/".join(parts)


@pytest.mark.parametrize(
    ("name", "observed"), [*(("resnet_batches", step) for step in range(4)), ("skipped_layers", 1)]
)
@pytest.mark.slow
def test_with_marks_other_shapes_and_other_layers_have_the_right_module_and_nearly_all_their_op(gpu, name, observed):
    recording = Recording(name)
    steps = recording.host["steps"]
    launches = [recorded_launches(recording, gpu, step) for step in steps]
    with StepStatsCollector(level="steps") as stats:
        play(stats, launches[observed], "ops", module_of)
        for each in launches:
            play(stats, each, "kernels", module_of)

    trace = stats.trace()
    for number, (step, truths) in enumerate(zip(steps, launches, strict=True), 1):
        times = np.array([record["end"] - record["start"] for record in recording.records_of(step)])
        events = trace.device_events.take(trace.device_events["step"] == number)
        events = events.take(np.lexsort((events["start"], events["correlation"])))
        nodes = [trace.names.nodes[node] for node in events["node"]]
        assert ["".join(node.modules) for node in nodes] == [module_of(owner) for owner, _, _ in truths]
        assert events["phase"].tolist() == [phase for _, phase, _ in truths]
        has_op = [node.name == owner for node, (owner, _, _) in zip(nodes, truths, strict=True)]
        assert times[has_op].sum() >= 0.95 * times.sum()


def fits(name, truth):
    parts, true_parts = name.split("/"), truth.split("/")
    is_whole = len(parts) == len(true_parts) or parts[-1] == "*"
    return is_whole and all(part in (true, "*") for part, true in zip(parts, true_parts, strict=False))


def layers(gpu, numbers, tail=("head",)):
    kernels = [("embed/op", "lookup")]
    kernels += [(f"layers/{n}/{part}/op", part) for n in numbers for part in ("norm", "attend", "expand", "contract")]
    kernels += [(f"{name}/op", name) for name in (*tail, "loss")]
    return [(owner, Phase.FORWARD, lambda name=name: gpu.kernel(name, times=(5, 1005))) for owner, name in kernels]


def test_a_skipped_layer_among_identical_ones_is_not_guessed(gpu):
    with StepStatsCollector(level="steps") as stats:
        play(stats, layers(gpu, range(6)), "ops")
        play(stats, skipping := layers(gpu, [0, 1, 3, 4, 5]))

    names = names_in_step(stats.trace(), 1)
    assert all(not name or fits(name, truth) for name, (truth, _, _) in zip(names, skipping, strict=True))
    assert names[5:9] == [f"layers/*/{part}/op" for part in ("norm", "attend", "expand", "contract")]
    assert names[-2:] == ["head/op", "loss/op"]


def test_equal_sequences_with_other_owners_keep_only_what_they_share(gpu):
    with StepStatsCollector(level="steps") as stats:
        play(stats, layers(gpu, [0, 1]), "ops")
        play(stats, layers(gpu, [0, 2]), "ops")
        play(stats, layers(gpu, [0, 1]))
    assert names_in_step(stats.trace(), 2)[4:6] == ["layers/0/contract/op", "layers/*/norm/op"]


def test_a_step_that_equals_one_kernel_map_is_doubted_by_another(gpu):
    with StepStatsCollector(level="steps") as stats:
        for numbers in (range(4), [0, 1, 3]):
            play(stats, layers(gpu, numbers), "ops")
        play(stats, layers(gpu, [0, 2, 3]))
    assert names_in_step(stats.trace(), 2)[5] == "layers/*/norm/op"


def test_a_streams_own_kernel_map_comes_before_an_equal_one_from_another(gpu):
    def tower(name, size, stream):
        kernels = [
            (f"{name}/{i}/{kernel[:4]}", kernel) for i in range(4) for kernel in ("norm", f"gemm_{size}", "gelu")
        ]
        return [(owner, Phase.OTHER, lambda k=k: gpu.kernel(k, times=(1, 2), stream=stream)) for owner, k in kernels]

    with StepStatsCollector(level="steps") as stats:
        play(stats, tower("query", 64, 1) + tower("text", 128, 2), "ops")
        play(stats, launches := tower("query", 128, 1) + tower("text", 128, 2))
    assert names_in_step(stats.trace(), 1) == [owner for owner, _, _ in launches]


def test_a_graph_in_a_node_does_not_take_the_names_of_ops_outside_it(gpu):
    kernels = ["lookup", *["norm", "attend", "expand", "contract"] * 3, "head", "loss"]
    with StepStatsCollector(level="steps") as stats:
        play(stats, layers(gpu, range(3)), "ops")
        with stats.step("kernels"), stats.node("teacher"):
            gpu.graph([(name, 10) for name in kernels])
    assert set(names_in_step(stats.trace(), 1)) == {"teacher"}


@pytest.mark.slow
def test_a_long_sequence_is_still_aligned():
    known = np.arange(20_000) % 7
    first, _ = align(Tokens(*[np.append(known, 9)] * 2), Tokens(known, known))
    assert (first[:-1] == np.arange(20_000)).all()


@pytest.mark.slow
def test_variants_are_kept_apart_and_outlive_the_window(gpu):
    variants = layers(gpu, range(3)), layers(gpu, range(3), tail=("metric", "count"))
    with StepStatsCollector(level="steps", window=2) as stats:
        for variant in variants:
            play(stats, variant, "ops")
        for variant in variants * 600:
            play(stats, variant)

    assert names_in_step(stats.trace(), 1201) == [owner for owner, _, _ in variants[1]]
    model = stats.build_cost_model()
    assert (model["layers/2/attend/op"].time.samples, model["metric/op"].time.samples) == (1202, 601)
    records = {record.node_name for entry in stats.run_metadata().step_stats.dev_stats for record in entry.node_stats}
    assert {"metric/op", "metric/op:op"} <= records  # tfprof needs the first to count the second.


def test_unrelated_work_and_work_in_another_node_get_no_learned_name(gpu):
    with StepStatsCollector(level="steps") as stats:
        play(stats, layers(gpu, range(3)), "ops")
        play(stats, layers(gpu, [], tail=("sort", "norm", "scan", "attend", "merge", "pick")))
        with stats.step("kernels"), stats.node("teacher"):
            for _, _, launch in layers(gpu, range(3)):
                launch()
    assert set(names_in_step(stats.trace(), 1)) == {""}
    assert set(names_in_step(stats.trace(), 2)) == {"teacher"}


def test_a_graph_from_before_the_collector_is_counted_unnamed(gpu):
    with StepStatsCollector(level="steps") as stats:
        play(stats, layers(gpu, range(3)), "ops")
        for _ in range(3):
            play(stats, [(None, Phase.OTHER, lambda: gpu.graph([(f"old{i}", 1000) for i in range(20)]))])
    summary = summarize(stats.trace())
    assert (summary.device_events, summary.unattributed_ns) == (15 + 60, 60_000)


def test_only_a_step_that_no_kernel_map_covers_asks_for_another(gpu, monkeypatch):
    novel = []
    monkeypatch.setattr(Schedule, "relearn", lambda self, step: novel.append(step))
    with StepStatsCollector(budget=0) as stats:
        play(stats, layers(gpu, range(30)), "ops")
        for launches in (layers(gpu, range(30)), layers(gpu, range(30), tail=("other",)), layers(gpu, range(20))):
            play(stats, launches)
        play(stats, layers(gpu, range(30), tail="abcdefgh"))
        play(stats, layers(gpu, range(20)), "ops")
        play(stats, layers(gpu, range(20)))
    assert novel == [3, 4]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 9), min_size=30, max_size=80), st.data())
def test_a_cut_sequence_is_aligned_to_positions_that_hold_the_truth(known, data):
    start = data.draw(st.integers(0, len(known) - 1))
    kept = np.delete(np.arange(len(known)), range(start, min(start + data.draw(st.integers(0, 9)), len(known))))
    values = np.array(known)
    first, last = align(Tokens(values[kept], values[kept]), Tokens(values, values))
    assert ((first < 0) | ((first <= kept) & (kept <= last))).all()
    assert (first >= 0).mean() > 0.9


# CUDA graphs

KINDS = {"k": DeviceKind.KERNEL, "c": DeviceKind.COPY, "s": DeviceKind.MEMSET}


@pytest.mark.parametrize(
    ("captured", "replayed", "is_in_order", "owners"),
    [
        ("kcsk", "kcsk", True, "0 1 2 3"),
        ("ckskc", "kkc", True, "1 3 4"),  # A copy and a memset were empty.
        ("kcck", "kck", True, "0 1|2 3"),  # One of two copies was, and nothing says which.
        ("kckc", "kcckc", True, "0 1 1 2 3"),  # The driver made two kernels of one copy.
        ("kk", "ksk", True, "0 - 1"),
        ("kckc", "cckk", False, "1 3 0 2"),  # The copies' records do not say where in the graph they are.
        ("kckc", "ckk", False, "1|3 0 2"),
        ("kck", "kkk", True, "0 1 2"),  # A copy ran as a kernel whose name we do not know.
        ("kck", "kkk", False, None),
        ("kck", "kckk", True, None),
        ("kkk", "kck", True, None),
    ],
)
def test_a_replay_is_matched_with_its_capture(captured, replayed, is_in_order, owners):
    capture = Capture(tuple(map(KINDS.get, captured)), tuple(range(len(captured))))
    found = match_capture(capture, list(map(KINDS.get, replayed)), is_in_order=is_in_order)
    assert (found and " ".join("|".join(map(str, each)) or "-" for each in found)) == owners


def test_only_the_drivers_own_kernels_count_as_copies_and_memsets():
    names = "memcpy32_post", "memcpy128", "memset32", "memcpy_kernel", "_Z8memset32Pi"
    assert list(map(kind_of_kernel, names)) == list(map(KINDS.get, "ccskk"))


# JAX


def test_every_jax_kernel_gets_its_own_scope(gpu, tmp_path):
    recording = Recording("jax_mlp")
    text = gzip.decompress((DATA / "cupti/jax_mlp/update.hlo.txt.gz").read_bytes()).decode()
    with StepStatsCollector(tmp_path, level="kernels") as stats:
        journal = stats._recorder.journal
        journal.add_sequence(read_program(text, journal.node_id))
        for step in recording.host["steps"]:
            with stats.step():
                recording.launch(gpu, recording.records_of(step))
        with stats.step(), stats.node("twice"):
            for step in recording.host["steps"][:2]:
                recording.launch(gpu, recording.records_of(step))

    forward = ["layer0/dot_general", "layer0/mul", "layer1/dot_general", "layer1/mul", "layer2/dot_general"]
    backward = ["layer2/add_any", "layer2/dot_general", "layer1/add_any", "layer1/transpose", "layer1/dot_general"]
    truth = [*forward, *backward, "layer0/add_any", "layer0/transpose", "layer2/transpose"]
    [trace] = load(tmp_path)
    assert [names_in_step(trace, number) for number in range(3)] == [truth] * 3
    assert trace.device_events["phase"][:13].tolist() == [Phase.FORWARD] * 5 + [Phase.BACKWARD] * 8
    assert sorted(names_in_step(trace, 3)) == sorted(f"twice/{name}" for name in truth * 2)
    model = stats.build_cost_model()
    assert (model["layer0/mul"].count, model["layer0/mul"].may_lack_gpu_time) == (3, False)
    own = trace.device_events.take(trace.device_events["step"] == 3)
    assert (model["twice"].source, model["twice"].time.total_ns) == ("stream:all", (own["end"] - own["start"]).sum())


def instruction(name, opcode, scope, rest=""):
    return f'  %{name} = (f32[2]{{0}}, s8[4]{{0}}) {opcode}(%x){rest}, metadata={{op_name="jit(f)/{scope}/op"}}\n'


def computation(name, *instructions):
    return f"{name} (x: f32[2]) -> f32[2] {{\n{''.join(instructions)}}}\n\n"


TWIN = ', metadata={deduplicated_name="fusion.1"}'
SCAN = (
    computation("%test", instruction("wrapped_compare", "fusion", "test"))
    + computation("%body", instruction("fusion.2", "fusion", "inner", TWIN), instruction("c.1", "custom-call", "dense"))
    + computation("%yes", instruction("loop_sin", "fusion", "yes"))
    + computation("%no", instruction("loop_cos", "fusion", "no"))
    + computation(
        "ENTRY %main",
        instruction("x", "parameter", "argument"),
        instruction("fusion.1", "fusion", "before", TWIN),
        instruction("c.2", "custom-call", "first"),
        instruction("c.3", "custom-call", "second"),
        instruction("loop_add", "fusion", "add"),
        instruction("w", "while", "loop", ", condition=%test, body=%body"),
        instruction("b", "conditional", "branch", ", branch_computations={%yes, %no}"),
        instruction("fusion.3", "fusion", "after", TWIN),
    )
)
OTHER = computation("ENTRY %main", instruction("loop_add", "fusion", "other"), instruction("loop_exp", "fusion", "exp"))


@pytest.mark.parametrize(
    ("kernels", "scopes"),
    [
        (
            "fusion_1 gemm gemm loop_add fusion_1 gemm fusion_1 gemm reduce loop_cos fusion_1",
            "before first second add inner dense inner dense dense no after",
        ),
        (
            "loop_add loop_exp fusion_1 gemm split gemm loop_add wrapped_compare loop_sin fusion_1 foreign",
            "other exp before first first|second second add test yes after -",
        ),
        ("loop_sin fusion_1 loop_add loop_exp", "yes after other exp"),  # The step began in the middle of a call.
        ("gemm reduce", "- -"),
    ],
)
def test_kernels_are_followed_through_loops_branches_libraries_and_programs(kernels, scopes):
    nodes = [NodeInfo("")]
    programs = tuple(read_program(text, lambda info: nodes.append(info) or len(nodes) - 1) for text in (SCAN, OTHER))
    found = match_programs(tuple(kernels.split()), programs)
    assert " ".join("|".join(nodes[each].modules[0] for each in owners) or "-" for owners in found) == scopes


@pytest.mark.parametrize(
    ("op_name", "name", "phase"),
    [
        ("jit(up)/jvp(Net)/while/body/closed_call/layers/jit(relu)/max", "Net/layers/relu/max", Phase.FORWARD),
        ("jit(up)/transpose(jvp(Net))/inp/transpose", "Net/inp/transpose", Phase.BACKWARD),
        ("jit(up)/transpose(jvp(Net))/checkpoint/rematted_computation/block/add", "Net/block/add", Phase.RECOMPUTE),
        ("jit(up)/jvp()/reduce_sum", "up/reduce_sum", Phase.FORWARD),
        ("jit(up)/jit(main)/vmap(adam)/sub;jit(up)/other/mul", "adam/sub", Phase.OTHER),
        ("jit(up)/block (left)/add", "block (left)/add", Phase.OTHER),
        ("jit(f)/jvp(Net)/body/cond/cond/branch_1_fun/a;b/add", "Net/body/cond/a;b/add", Phase.FORWARD),
        ("jit(f)/top/transpose(jvp(N))/a/top/jvp(N)/a/checkpoint/r/mul", "top/N/a/r/mul", Phase.BACKWARD),
    ],
)
def test_scopes(op_name, name, phase):
    assert (scope_of(op_name).name, scope_of(op_name).phase) == (name, phase)


def test_escapes_in_a_scope_are_undone():
    nodes = []
    read_program(computation("ENTRY %main", instruction("a", "fusion", r"\345\261\202\"")), nodes.append)
    assert nodes[0].name == '层"/op'
