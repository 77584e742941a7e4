"""TensorFlow's own profiler reads our profiles and answers as we do. test_tfprof_answers.py runs this."""

import random
import sys
from pathlib import Path

from tensorflow.core.profiler import tfprof_log_pb2, tfprof_options_pb2, tfprof_output_pb2
from tensorflow.python.util import _pywrap_tfprof as tfprof

from stepstats import protos
from stepstats.analysis.profile import Profile, options, to_profile_proto
from tests.analysis.test_tfprof_answers import recorded
from tests.frameworks.models import PRODUCTS, Net, record, trainer
from tests.support.with_tensorflow import check_schema

EVERYTHING = {f"{kind}_regexes": [".*"] for kind in ("account_type", "start_name", "show_name")}
PATTERNS = (
    ".*MatMul.*",
    "net",
    "net/[^/]*",
    "gradients/.*",
    ".*Const.*",
    "[A-M].*",
    ".*ops.py.*",
    ".*:dense.*",
    "rnn/.*",
)


def theirs(message, folder, kind, step=-1, **chosen):
    """From a fresh profiler, because of Q14."""
    (folder / "profile.pb").write_bytes(message.SerializeToString())
    tfprof.ProfilerFromFile(str(folder / "profile.pb").encode())
    query = tfprof_options_pb2.OptionsProto(step=step, output="none", **chosen)
    result = tfprof.Profile(kind.encode(), query.SerializeToString())
    tfprof.DeleteProfiler()
    return (protos.GraphNodeProto if kind in ("scope", "graph") else protos.MultiGraphNodeProto).FromString(result)


def random_options(chance, kind):
    orders = [name for name in options.ORDERS[1:] if name != "occurrence" or kind in ("op", "code")]
    chosen = EVERYTHING | {
        "max_depth": chance.choice([int(kind == "code"), 1, 2, 3, 5, 60, 60, 60]),  # 0 crashes its code view.
        "order_by": chance.choice(orders),
        "account_displayed_op_only": chance.random() < 0.4,
    }
    if chance.random() < 0.4:  # One pattern, because of Q13.
        chosen["account_type_regexes"] = [chance.choice(["MatMul", "[A-M].*", ".*cpu:0", "_trainable_variables"])]
    for role in ("start", "show", "hide", "trim"):
        if chance.random() < 0.25:
            chosen[f"{role}_name_regexes"] = chance.sample(PATTERNS, chance.randint(0, 4))
    return chosen | {f"min_{name}": chance.choice([1, 2, 50]) for name in options.FIGURES if chance.random() < 0.07}


def check_random_queries(folder, count):
    chance = random.Random(0)
    for name in ("mlp_train", "while_rnn", "multi_device"):
        traces = recorded(name).load()
        message, profiles = to_profile_proto(traces), {-1: Profile(traces), 1: Profile(traces, step=1)}
        for _ in range(count):
            kind, step = chance.choice(options.VIEWS), chance.choice(list(profiles))
            chosen = random_options(chance, kind)
            ours = profiles[step].view(kind, **chosen).to_proto()
            assert ours == theirs(message, folder, kind, step, **chosen), (name, kind, step, chosen)


def check_pytorch_run(folder):
    trace = record(trainer(Net()), level="ops").trace()
    message, profile = to_profile_proto(trace), Profile(trace)
    for kind in ("scope", "op", "graph"):
        chosen = EVERYTHING | {"max_depth": 60, "order_by": "name"}
        root = theirs(message, folder, kind, **chosen)
        assert root.total_float_ops == 3 * sum(PRODUCTS.values())
        assert root == profile.view(kind, **chosen).to_proto(), kind
    assert (
        theirs(message, folder, "code", **chosen).total_exec_micros == profile.view("code").root.total.exec_micros > 0
    )


def main():
    for message, module in (
        ("ProfileProto", tfprof_log_pb2),
        ("GraphNodeProto", tfprof_output_pb2),
        ("MultiGraphNodeProto", tfprof_output_pb2),
    ):
        check_schema(getattr(protos, message).DESCRIPTOR, getattr(module, message).DESCRIPTOR, set())
    check_random_queries(Path(sys.argv[1]), 150)
    check_pytorch_run(Path(sys.argv[1]))
