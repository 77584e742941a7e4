"""What an `ops` step records."""

import contextlib
import copy
import gc
import inspect
import io
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from stepstats import StepStatsCollector, load, summarize
from stepstats.frameworks.pytorch import ops
from stepstats.protos import GraphDef, OpLogProto
from stepstats.trace.model import Phase
from tests.frameworks.models import BATCH, PRODUCTS, Block, Net, flops_by_module, ops_of, record, scaled, trainer
from tests.support.helpers import stepstats


def observe(work, **options):
    return record(work, 1, level="ops", **options).trace()


@pytest.mark.parametrize("is_given", [True, False])
def test_each_op_has_its_module_phase_and_flops(is_given):
    model = Net()
    trace = record(trainer(model), model=model if is_given else None).trace()
    assert flops_by_module(trace) == {"forward": PRODUCTS, "backward": scaled(PRODUCTS, 2)}

    names = {op.name: op for op, _, _ in ops_of(trace)}
    assert names["blocks/1/up/aten.addmm"].inputs == (
        "blocks/1/up/bias",
        "blocks/1/norm/aten.native_layer_norm",
        "blocks/1/up/aten.t",
    )
    assert names["blocks/1/aten.gelu/aten.gelu_backward"].phase == Phase.BACKWARD
    assert names["(outside model)/aten.mean"].phase == Phase.FORWARD
    assert names["optimizer/aten.sqrt"].phase == Phase.OPTIMIZER
    for name in ("blocks/0/up/aten.addmm", "blocks/0/up/aten.addmm/aten.mm"):
        line = trace.names.stacks[names[name].stack][-1]
        assert (line.function, line.line) == ("Block.forward", inspect.getsourcelines(Block.forward)[1] + 1)
    for name in ("blocks/0/aten.gelu", "blocks/0/aten.gelu/aten.gelu_backward"):  # Only the function is known.
        line = trace.names.stacks[names[name].stack][-1]
        assert (line.function, line.line) == ("Block.forward", inspect.getsourcelines(Block.forward)[1])

    summary = summarize(trace)
    assert summary.flops == 3 * sum(PRODUCTS.values())
    assert summary.trainable_parameters["blocks/0"] == 2 * 16 * 24 + 24 + 3 * 16
    block = next(node for node in summary.nodes if node.name == "blocks/1")
    assert block.host_ns == pytest.approx(sum(block.host_ns_by_phase.values()), abs=2)
    assert set(block.host_ns_by_phase) == {"forward", "backward"}


def test_the_programs_nodes_hold_the_modules_and_no_time_counts_twice():
    model, inputs = Net(), torch.randn(BATCH, 16)
    with StepStatsCollector() as stats:
        for _ in range(6):
            with stats.step():
                with stats.node("encoder"):
                    loss = model(inputs).sum()
                with stats.node("back"):
                    loss.backward()

    trace = stats.trace()
    names = {op.name: op.within for op, _, _ in ops_of(trace)}
    assert (names["encoder/head/aten.addmm"], names["encoder/head/aten.addmm/aten.mm"]) == ("encoder", "back")
    assert names["encoder/head/weight/aten.add_"] == "back"
    spans = trace.spans.take(trace.spans["step"] == 2)
    assert spans["self_ns"].sum() <= (trace.steps["end"] - trace.steps["start"])[2]


def test_a_step_exports_an_acyclic_graph_an_op_log_and_a_cost_graph(tmp_path):
    stats = record(trainer(Net()), folder=tmp_path / "run")
    graph, seen = stats.graph(), set()
    for node in graph.node:
        assert {each.lstrip("^").partition(":")[0] for each in node.input} <= seen and node.name not in seen
        seen.add(node.name)
    nodes = {node.name: node for node in graph.node}
    assert [dim.size for dim in nodes["blocks/1/up/aten.addmm"].attr["_output_shapes"].list.shape[0].dim] == [BATCH, 56]
    assert [dim.size for dim in nodes["head/weight"].attr["shape"].shape.dim] == [5, 16]
    assert stats.run_metadata(2).partition_graphs[0] == graph

    log = stats.op_log()
    entry = next(entry for entry in log.log_entries if entry.name == "head/aten.addmm")
    assert (entry.float_ops, list(entry.types)) == (PRODUCTS["head"], ["forward"])
    assert log.id_to_string[entry.code_def.traces[-1].function_id] == "Net.forward"
    costs = stats.build_cost_model().cost_graph().node
    product = next(node for node in costs if node.name == "head/aten.addmm")
    assert [costs[each.preceding_node].name for each in product.input_info] == list(nodes[product.name].input)
    assert product.output_info[0].size == BATCH * 5 * 4

    for name, kind, expected in (("graph", GraphDef, graph), ("op-log", OpLogProto, log)):
        stepstats("export", tmp_path / "run", "--format", name, "-o", tmp_path / name)
        assert kind.FromString((tmp_path / name).read_bytes()) == expected
    assert "chose" not in stepstats("export", tmp_path / "run", "--format", "run-metadata", "-o", tmp_path / "m").stderr
    assert summarize(load(tmp_path / "m")).nodes
    assert {op.op: op.flops for op in stats.op_table()}["aten.addmm"] == sum(PRODUCTS.values())


def test_a_change_through_a_view_is_an_edge():
    def work():
        base = torch.zeros(4, 4)
        base[0].add_(1)
        return base.sum()

    inputs = {op.op: op.inputs for op, _, _ in ops_of(observe(work))}
    assert inputs["aten.sum"] == ("(outside model)/aten.zeros", "^(outside model)/aten.add_")


class Checkpointed(Net):
    def __init__(self, use_reentrant):
        super().__init__()
        self.use_reentrant, self.mix = use_reentrant, nn.Parameter(torch.ones(16, 16))
        self.blocks[1].norm.weight = self.blocks[0].norm.weight

    def forward(self, x):
        x = checkpoint(self.blocks[0], x, use_reentrant=self.use_reentrant)
        x = checkpoint(lambda x: self.blocks[1](x @ self.mix).sin(), x, use_reentrant=self.use_reentrant)
        return self.head(x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recompute_and_backward_land_on_the_right_module(use_reentrant):
    model = nn.Sequential(nn.Identity(), Checkpointed(use_reentrant))
    trace = observe(lambda: model(torch.randn(BATCH, 16, requires_grad=True)).sum().backward())
    forward = {f"1/{module}": flops for module, flops in PRODUCTS.items()} | {"1": 2 * BATCH * 16 * 16}
    recomputed = {module: flops for module, flops in forward.items() if module != "1/head"}
    if not use_reentrant:
        del recomputed["1/blocks/0/down"]  # It stops once it has what backward needs.
    assert flops_by_module(trace) == {"forward": forward, "backward": scaled(forward, 2), "recompute": recomputed}
    assert {"1/blocks/1/up/aten.addmm/recompute", "1/blocks/1/up/aten.addmm/aten.mm"} <= {
        op.name for op, _, _ in ops_of(trace)
    }


def test_tied_weights_and_a_module_in_two_places():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            shared = nn.Linear(4, 4, bias=False)
            self.left, self.right, self.out = nn.Sequential(shared), nn.Sequential(shared), nn.Linear(4, 4, bias=False)
            self.out.weight = shared.weight

        def forward(self, x):
            return self.out(self.right(self.left(x)[:2])[:1])

    model = Tied()
    trace = observe(lambda: model(torch.ones(3, 4, requires_grad=True)).sum().backward())
    forward = {"left/0": 96, "right/0": 64, "out": 32}
    assert flops_by_module(trace) == {"forward": forward, "backward": scaled(forward, 2)}
    assert summarize(trace).trainable_parameters[""] == 16


def test_in_place_ops_on_views_and_custom_functions_keep_their_backward():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * 2

        @staticmethod
        def backward(_, gradient):
            return gradient.cos()

    class Doubling(nn.Module):
        def forward(self, x):
            return Twice.apply(x)

    model = nn.Sequential(nn.Linear(4, 4), nn.Flatten(0), nn.ReLU(inplace=True), Doubling(), nn.Tanh())
    trace = observe(lambda: model(torch.ones(2, 4)).sum().backward())
    owners = {op.op: op.modules for op, _, _ in ops_of(trace) if op.phase == Phase.BACKWARD}
    assert [owners[f"aten.{op}"] for op in ("threshold_backward", "cos", "tanh_backward")] == [("2",), ("3",), ("4",)]


def test_several_models_are_named_by_key_or_class():
    maker, judge = nn.Sequential(nn.Linear(2, 3)), nn.Linear(3, 1)

    def work():
        nn.MSELoss()(judge(maker(torch.ones(1, 2))), torch.ones(1, 1)).backward()

    assert set(flops_by_module(observe(work))["forward"]) == {"Sequential/0", "Linear"}
    trace = observe(work, model={"g": maker, "d": judge})
    assert set(flops_by_module(trace)["backward"]) == {"g/0", "d"}
    assert "MSELoss/aten.mse_loss" in {op.name for op, _, _ in ops_of(trace)}


def test_inference_mode_has_the_same_results_and_flops():
    model, inputs = nn.Sequential(Net(), nn.Unflatten(0, (1, 1, -1)), nn.Conv2d(1, 2, 3)), torch.randn(BATCH, 16)
    results = []
    with torch.inference_mode():
        trace = observe(lambda: results.append(model(inputs)))
        assert torch.equal(results[0], model(inputs))
    expected = {f"0/{module}": flops for module, flops in PRODUCTS.items()} | {"2": 2 * 9 * results[0].numel()}
    assert flops_by_module(trace) == {"forward": expected}


@torch.library.custom_op("stepstats_test::collect", mutates_args=())
def collect(x: torch.Tensor) -> torch.Tensor:
    gc.collect()
    return x.clone()


def test_a_garbage_collection_is_not_an_ops_time():
    collect(torch.ones(1))
    trace = observe(lambda: collect(torch.ones(1)))
    [pause] = summarize(trace).phases
    assert max(time for _, time, _ in ops_of(trace)) < pause.host_ns / 2


def test_copies_of_a_model_do_not_pile_up_in_a_step():
    model, copies = Net(), []

    def work():
        for _ in range(3):
            (twin := copy.deepcopy(model))(torch.ones(BATCH, 16)).sum().backward()
            copies.append(weakref.ref(twin))
        del twin
        assert [each() for each in copies] == [None] * 3

    trace = observe(work, model=model)
    summary = summarize(trace)
    assert flops_by_module(trace)["forward"] == {f"Net/{module}": 3 * flops for module, flops in PRODUCTS.items()}
    assert summary.trainable_parameters[""] == sum(each.numel() for each in model.parameters())


def test_memory_at_the_peak_by_kind_and_module():
    width, rows = 256, 4096
    model = nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh(), nn.Linear(width, width, bias=False))
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9), torch.ones(rows, width)

    def step():
        optimizer.zero_grad()
        model(inputs).backward(inputs)
        optimizer.step()

    stats = record(step)
    [peak] = summarize(stats.trace()).memory_at_peak
    weight, batch = 4 * width * width, 4 * rows * width
    # In the backward of Tanh: its output, the gradient that it is given, and the one that it makes.
    assert peak["node"] == "1/aten.tanh/aten.tanh_backward"
    assert peak["by_kind"] == pytest.approx(
        {
            **dict.fromkeys(("parameters", "optimizer_state"), 2 * weight),
            "activations": 2 * batch,
            "other": batch,
            "gradients": weight,
            "temporaries": 2 * batch,
        },
        abs=16,
    )
    assert peak["bytes"] == sum(peak["by_kind"].values())
    assert peak["by_module"]["1"] == {"activations": batch, "temporaries": batch}
    assert peak["by_module"]["0"] == {"parameters": weight, "optimizer_state": weight}
    assert stats.build_cost_model()["1/aten.tanh"].memory["cpu_torch"][:3] == (batch,) * 3


def test_nothing_of_the_program_is_kept_alive():
    def run():
        model = Net()
        stats = StepStatsCollector(model=model, level="ops")
        with stats.step():
            hidden = model(torch.ones(BATCH, 16))
            storage = weakref.ref(hidden.untyped_storage())
            hidden.sum().backward()
            del hidden
            assert storage() is None
        return stats, weakref.ref(model), weakref.ref(model.head.weight)

    gc.disable()
    try:
        stats, model, weight = run()
        assert model() is None and weight() is None
    finally:
        gc.enable()
    stats.close()


def test_the_programs_own_modes_may_begin_and_end_anywhere():
    model, counter = Net(), FlopCounterMode(display=False)
    with StepStatsCollector(level="ops") as stats, contextlib.ExitStack() as modes:
        with stats.step():
            modes.enter_context(counter)
            model(torch.ones(BATCH, 16))
        with stats.step():
            model(torch.ones(BATCH, 16))
            modes.close()
            model(torch.ones(BATCH, 16))
    assert counter.get_total_flops() == 2 * sum(PRODUCTS.values())
    assert flops_by_module(stats.trace()) == {"forward": scaled(PRODUCTS, 3)}
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unusual_tensors_and_transforms_pass_through():
    def work():
        sparse = nn.Embedding(5, 2, sparse=True)
        sparse(torch.tensor([1])).sum().backward()
        assert sparse.weight.grad.coalesce().values().tolist() == [[1, 1]]
        nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
        assert functional.linear(nested, torch.ones(4, 3)).values().sum() == 36
        assert torch.nested.nested_tensor([torch.ones(2), torch.ones(1)]).mul(2).unbind()[1].item() == 2
        assert torch.vmap(torch.func.grad(torch.sin))(torch.zeros(3)).tolist() == [1, 1, 1]
        assert nn.Linear(2, 2, device="meta")(torch.ones(2, device="meta")).shape == (2,)
        assert nn.LazyLinear(3)(torch.ones(2)).shape == (3,)
        assert torch.jit.script(nn.Linear(2, 1))(torch.ones(2)).shape == (1,)
        assert torch.fx.symbolic_trace(Net())(torch.ones(16)).shape == (5,)
        torch.save(Net(), saved := io.BytesIO())
        assert b"stepstats" not in saved.getvalue()
        assert torch.tensor([1j]).conj().numel() == torch.ones(1).numpy().size

    assert len(ops_of(observe(work))) > 20


def test_an_error_in_an_op_or_in_our_own_code_leaves_nothing_behind(monkeypatch, caplog):
    with StepStatsCollector(level="ops") as stats:
        with pytest.raises(RuntimeError, match="cannot be multiplied"), stats.step():
            nn.Sequential(nn.Linear(2, 2))(torch.ones(3, 3))
        monkeypatch.setattr(ops.OpReader, "read", None)
        with stats.step():
            assert (torch.ones(2) + 1).tolist() == [2, 2]
    assert not torch.autograd._profiler_enabled()
    assert "0/aten.addmm" in {op.name for op, _, _ in ops_of(stats.trace())}
    assert caplog.text.count("internal error, so") == 1
    caplog.clear()


def test_a_step_with_too_many_ops_is_cut_short_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(ops, "MAX_OPS", 10)
    assert len(ops_of(observe(lambda: [torch.ones(1) for _ in range(50)]))) == 10
    assert "only the first of them are named" in caplog.text


def test_other_threads_are_left_alone():
    model = Net()

    def work():
        thread = threading.Thread(target=lambda: model(torch.ones(100, 16)).sum().backward())
        thread.start()
        model(torch.ones(BATCH, 16))
        thread.join()

    assert flops_by_module(observe(work)) == {"forward": PRODUCTS}


@pytest.mark.parametrize(
    ("owner", "name", "feature"),
    [
        (torch._C, "_current_autograd_node", "naming modules and ops"),
        (torch._C._autograd, "_enable_profiler_legacy", "naming ops"),
        (torch.utils.data.dataloader, "_BaseDataLoaderIter", "timing DataLoaders"),
    ],
)
def test_a_missing_private_name_turns_its_feature_off_with_one_message(monkeypatch, caplog, owner, name, feature):
    monkeypatch.delattr(owner, name)
    summary = summarize(record(trainer(Net()), level="ops").trace())
    assert [message.partition(" is off with PyTorch")[0] for message in summary.messages] == [feature]
    assert {"forward", "backward", "optimizer"} <= {phase.name for phase in summary.phases}
    assert bool(summary.ops) == ("ops" not in feature)
    assert ("blocks/0/up" in {node.name for node in summary.nodes}) == ("modules" not in feature)


def test_frameworks_false_records_only_the_programs_nodes():
    summary = summarize(record(trainer(Net()), level="ops", frameworks=False).trace())
    assert not summary.ops and {phase.name for phase in summary.phases} <= {"garbage_collection"}
