"""Copies of a run's metrics for TensorBoard, and for Weights & Biases if the config names a project."""

import dataclasses
import importlib.util
import io
import time
import uuid
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rpt_jax import files
from rpt_jax.config.options import Config
from rpt_jax.distributed import hosts
from rpt_jax.errors import UserError
from rpt_jax.evaluation.summaries import MODES
from rpt_jax.storage.paths import list_directory
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.training.callbacks import Callback
from rpt_jax.training.trainer import StepResult


def check_dashboards(config: Config) -> None:
    if config.log.wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("log.wandb_project is set but wandb is not installed. Install it, or leave the option empty.")


class Dashboards(Callback):
    """Does nothing except on the leader. Events are rewritten from the run's logs, so a replayed step shows once."""

    def __init__(self, directory: RunDirectory, config: Config) -> None:
        self._events, self._wandb = directory.tensorboard / f"events.out.tfevents.{time.time_ns()}.rpt_jax", None
        if not hosts.is_leader():
            return
        stale_paths = list_directory(directory.tensorboard, r"events\.out\.tfevents\.\d{19}\.rpt_jax")
        accuracies = [
            _get_accuracy_metrics(result)
            for series in reversed(directory.read_evaluation_series())
            for result in series
        ]
        logged = sorted([*directory.read_metrics(), *accuracies], key=lambda line: line["step"])
        files.write_atomically(
            self._events, _encode_events([Event(file_version="brain.Event:2"), *map(_build_event, logged)])
        )
        for path in stale_paths:
            path.unlink()
        if config.log.wandb_project:
            self._wandb = _start_wandb(directory, config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=int(failure is not None))

    def on_step(self, result: StepResult) -> None:
        self._log_metrics(result.metrics)

    def on_evaluation(self, evaluation: dict[str, Any]) -> None:
        self._log_metrics(_get_accuracy_metrics(evaluation))

    def _log_metrics(self, metrics: dict[str, Any]) -> None:
        if hosts.is_leader():
            files.append_bytes(self._events, _encode_events([_build_event(metrics)]))
        if self._wandb:
            self._wandb.log(metrics)


def _start_wandb(directory: RunDirectory, config: Config) -> Any:
    import wandb

    if not (stored := directory.read_result("wandb")):
        directory.write_result("wandb", stored := {"id": uuid.uuid4().hex})
    try:
        run = wandb.init(
            project=config.log.wandb_project,
            name=directory.path.name,
            id=stored["id"],
            resume="allow",
            config=dataclasses.asdict(config),
            allow_val_change=True,
            dir=None if files.is_remote(directory.path) else str(directory.path),
        )
    except wandb.Error as error:
        raise UserError(f"log.wandb_project: {error}") from None
    run.define_metric("*", step_metric="step")  # Its own counter cannot go back to a checkpoint.
    return run


def _get_accuracy_metrics(evaluation: dict[str, Any]) -> dict[str, Any]:
    metrics = {"step": evaluation["step"], "eval/heldout_loss": evaluation.get("heldout_loss")}
    for mode in filter(evaluation.__contains__, MODES):
        for split, estimate in evaluation[mode].items():
            metrics[f"eval/{mode}.{split}"] = estimate["accuracy"]
            metrics[f"eval/{mode}.{split}.log_likelihood"] = estimate.get("log_likelihood")
    return {key: value for key, value in metrics.items() if value is not None}


def _build_event(metrics: dict[str, Any]) -> Event:
    values = [Summary.Value(tag=key, simple_value=x) for key, x in metrics.items() if key != "step" and x is not None]
    return Event(wall_time=time.time(), step=metrics["step"], summary=Summary(value=values))


def _encode_events(events: list[Event]) -> bytes:
    writer = RecordWriter(buffer := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
