"""Arguments and options that several commands share."""

from pathlib import Path

import click

inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
graph_option = click.option(
    "--graph", type=Path, metavar="FILE", help="For TensorFlow's files: the GraphDef that was run."
)
op_log_option = click.option(
    "--op-log", type=Path, metavar="FILE", help="For TensorFlow's files: an OpLogProto with FLOPs and call stacks."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")

INPUT_HELP = "INPUT is a run folder, one of its logs, a trace from torch.profiler, or TensorFlow's files."
