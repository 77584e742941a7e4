"""TensorBoard, MLflow and offline Weights & Biases, each read back through its own client."""

import json
import os

import pytest

from tests.support.helpers import ROOT, run_python

pytestmark = pytest.mark.extras

# One process runs the three jobs and reads them back, because importing these libraries takes most of the time.
JOBS = """
import glob, json, os, runpy, subprocess, sys
sys.modules["tensorboard.compat.notf"] = sys  # With this marker, TensorBoard does not load TensorFlow.
import lightning, mlflow, torch, transformers, wandb
from lightning.pytorch import loggers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from stepstats.integrations import huggingface, lightning as for_lightning

def plain_loop():
    runpy.run_path(sys.argv[2])

def trainer():
    os.environ["TENSORBOARD_LOGGING_DIR"] = "board"
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (240, 64))]
    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=1, logging_steps=10, save_strategy="no", report_to=["tensorboard", "mlflow", "wandb"]
    )
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=texts)
    callback = huggingface.StepStatsCallback()
    trainer.add_callback(callback)
    before = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert trainer.callback_handler.callbacks == before
    assert [each["step"] for each in trainer.state.log_history if "stepstats/step_seconds" in each] == [10, 20, 30]

def lightning_trainer():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Embedding(50, 4)
        def forward(self, input_ids):
            return self.layer(input_ids)
        def training_step(self, batch):
            self.log("loss", loss := self(batch).mean())
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trackers = [
        loggers.TensorBoardLogger("board"),
        loggers.MLFlowLogger(tracking_uri=mlflow.get_tracking_uri()),
        loggers.WandbLogger(offline=True),
    ]
    lightning.Trainer(
        max_epochs=1, log_every_n_steps=10, logger=trackers, callbacks=[for_lightning.StepStatsCallback()],
        enable_checkpointing=False,
    ).fit(Module(), torch.utils.data.DataLoader(torch.randint(50, (240, 64)), batch_size=8))

def from_tensorboard():
    events = EventAccumulator(glob.glob("board/**/events.*", recursive=True)[0]).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}

def from_mlflow():
    client = mlflow.MlflowClient()
    [run] = client.search_runs([each.experiment_id for each in client.search_experiments()])
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {key: [(each.step, each.value) for each in history] for key, history in histories.items()}

def from_wandb():
    command = sys.executable, "-m", "wandb", "leet", "inspect", "--json", glob.glob("wandb/offline-run-*")[0]
    records = map(json.loads, subprocess.check_output(command).splitlines())
    rows = [each["history"]["item"] for each in records if each["type"] == "history"]
    return {key: [(row["_step"], row[key]) for row in rows if key in row] for key in set().union(*rows)}

results = {}
for job in (plain_loop, trainer, lightning_trainer):
    os.mkdir(folder := os.path.join(sys.argv[1], job.__name__))
    os.chdir(folder)
    os.environ["WANDB_DIR"] = folder
    mlflow.set_tracking_uri(f"file://{folder}/mlruns")
    job()
    wandb.finish()
    wandb.teardown()
    mlflow.end_run()
    results[job.__name__] = {"tensorboard": from_tensorboard(), "mlflow": from_mlflow(), "wandb": from_wandb()}
with open(os.path.join(sys.argv[1], "results.json"), "w") as file:
    json.dump(results, file)
"""


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    variables = {f"WANDB_{kind}_DIR": str(folder) for kind in ("CONFIG", "CACHE", "DATA")}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}
    variables |= {"WANDB_X_DISABLE_META": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true", "WANDB_CONSOLE": "off"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true", "DO_NOT_TRACK": "true"}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    run_python("-c", JOBS, folder, os.fspath(ROOT / "examples/with_trackers.py"), **variables)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    ("job", "steps", "wandb_steps", "wandb_entries"),
    [
        ("plain_loop", [10, 20, 30], [9, 19, 29], 30),
        ("trainer", [10, 20, 30], [0, 1, 2], 4),  # The Trainer also logs its totals.
        ("lightning_trainer", [9, 19, 29], [0, 1, 2], 3),
    ],
)
def test_each_tracker_gets_the_figures_at_the_users_own_steps(logged, job, steps, wandb_steps, wandb_entries):
    def series(tracker, name):
        [points] = [each for key, each in logged[job][tracker].items() if key.removeprefix("train/") == name]
        return [step for step, _ in points], [value for _, value in points]

    _, seconds = series("mlflow", "stepstats/step_seconds")
    assert all(each > 0 for each in seconds)
    for tracker, expected in (("tensorboard", steps), ("mlflow", steps), ("wandb", wandb_steps)):
        assert series(tracker, "stepstats/step_seconds") == (expected, pytest.approx(seconds))
        assert series(tracker, "stepstats/tokens_per_second")[1] == pytest.approx([512 / each for each in seconds])
    assert series("wandb", "_step")[1] == list(range(wandb_entries))
