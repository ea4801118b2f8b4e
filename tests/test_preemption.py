"""Recovery from SIGKILL, other signals, full disks, non-finite gradients and concurrent runs."""

import itertools
import os
import pkgutil
import resource
import signal

import jax
import kill_check
import pytest
import runs
import tiny

import rpt_jax
from rpt_jax.algorithms import update
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.main import main
from rpt_jax.storage import checkpoints
from rpt_jax.training.trainer import Trainer


@pytest.fixture
def call_after_step(monkeypatch):
    """`call_after_step(step, callback)` calls `callback` once, when `Trainer.run_step` has finished `step`."""
    callbacks = {}
    original_run_step = Trainer.run_step

    def run_step(self, state, step):
        result = original_run_step(self, state, step)
        if callback := callbacks.pop(step, None):
            callback()
        return result

    monkeypatch.setattr(Trainer, "run_step", run_step)
    return callbacks.__setitem__


@pytest.fixture(scope="module")
def expected_outputs(chat_directory, tmp_path_factory):
    """The outputs of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    rpt_jax.train(tiny.make_config(chat_directory), directory)
    return kill_check.read_run_outputs(directory)


def test_run_resumed_after_sigkill_equals_uninterrupted_run(chat_directory, tmp_path):
    assert kill_check.check_kill_recovery(chat_directory, tmp_path, ["save", "step", "save"], seed=0) >= 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_and_exits(config, tmp_path, expected_outputs, call_after_step, signal_number):
    original_handler = signal.getsignal(signal_number)
    flags = [*tiny.format_flags(config), f"--workdir={tmp_path}"]
    call_after_step(2, lambda: os.kill(os.getpid(), signal_number))
    assert main(flags) == 128 + signal_number
    assert runs.list_checkpoint_steps(tmp_path) == [0, 2]
    assert signal.getsignal(signal_number) == original_handler
    assert main(flags) == 0
    assert kill_check.read_run_outputs(tmp_path) == expected_outputs


@pytest.mark.parametrize(
    ("function_name", "call_count", "last_step"),
    [
        ("rpt_jax.rollout.executor.decode_chunk", 1, 0),  # In the evaluation of step 0.
        ("rpt_jax.rollout.cache.prefill", 3, 1),
        ("rpt_jax.training.trainer.build_grpo_examples", 3, 2),
        ("rpt_jax.evaluation.accuracy.predict_answers", 2, 3),  # In the last evaluation.
    ],
)
def test_signal_cancels_work_in_progress_and_resume_is_exact(
    config, tmp_path, expected_outputs, monkeypatch, function_name, call_count, last_step
):
    calls = []
    original_function = pkgutil.resolve_name(function_name)

    def signal_on_last_call(*args, **kwargs):
        calls.append(function_name)
        if len(calls) == call_count:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_function(*args, **kwargs)

    monkeypatch.setattr(function_name, signal_on_last_call)
    with pytest.raises(rpt_jax.Interrupted, match=f"Stopped at step {last_step}"):
        rpt_jax.train(config, tmp_path)
    assert (len(calls), runs.count_logged_steps(tmp_path)) == (call_count, last_step)
    assert not (tmp_path / f"eval/step_{last_step:06d}.json").exists()
    rpt_jax.train(config, tmp_path)
    assert kill_check.read_run_outputs(tmp_path) == expected_outputs


def test_checkpoint_minutes_triggers_saves(config, tmp_path):
    config.checkpoint.update(minutes=1e-9, keep=0)
    rpt_jax.train(config, tmp_path)
    assert runs.list_checkpoint_steps(tmp_path) == [0, 1, 2, 3]


def test_resumed_run_reads_stored_index_without_scoring(
    config, tmp_path, expected_outputs, call_after_step, monkeypatch
):
    call_after_step(1, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(rpt_jax.Interrupted):
        rpt_jax.train(config, tmp_path)
    monkeypatch.setattr(CorpusExperiment, "score_corpus", lambda _: pytest.fail("The corpus was scored again."))
    rpt_jax.train(config, tmp_path)
    assert kill_check.read_run_outputs(tmp_path) == expected_outputs


def test_concurrent_run_in_same_workdir_raises(config, tmp_path, expected_outputs, call_after_step):
    errors = []

    def start_second_run():
        with pytest.raises(rpt_jax.UserError, match="Another run is using") as error:
            rpt_jax.train(config, tmp_path)
        errors.append(error.value)

    call_after_step(2, start_second_run)
    rpt_jax.train(config, tmp_path)
    assert errors
    assert kill_check.read_run_outputs(tmp_path) == expected_outputs


def test_full_disk_leaves_earlier_checkpoint_intact(config, tmp_path, expected_outputs, call_after_step):
    config.checkpoint.update(every=2, keep=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    max_file_bytes = 30_000  # Enough for the logs, but not for the parameters.
    call_after_step(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1])))
    try:
        with pytest.raises(rpt_jax.UserError, match="Could not write to storage"):
            rpt_jax.train(config, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert runs.list_checkpoint_steps(tmp_path) == [0]
    rpt_jax.train(config, tmp_path)
    assert kill_check.read_run_outputs(tmp_path) == expected_outputs


def inject_nan_gradients(monkeypatch, steps):
    step_counter = itertools.count(1)
    original_compute_gradient = update.compute_gradient

    def compute_gradient(*args, **kwargs):
        gradient, outputs = original_compute_gradient(*args, **kwargs)
        factor = float("nan") if next(step_counter) in steps else 1.0
        return jax.tree.map(lambda leaf: leaf * factor, gradient), outputs

    monkeypatch.setattr(update, "compute_gradient", compute_gradient)


def test_non_finite_gradient_is_skipped_and_logged(config, tmp_path, monkeypatch):
    inject_nan_gradients(monkeypatch, {1, 3})
    config.checkpoint.update(every=1, keep=0)
    config.optim.max_skipped = 2
    config.train.steps = 4
    metrics = rpt_jax.train(config, tmp_path)
    assert [line["skipped_update"] for line in metrics] == [1, 0, 1, 0]
    assert [line["grad_norm"] is None for line in metrics] == [True, False, True, False]
    assert runs.list_checkpoint_steps(tmp_path) == [0, 2, 4]


def test_non_finite_last_gradient_stops_run_without_export(config, tmp_path, monkeypatch):
    inject_nan_gradients(monkeypatch, {3})
    config.checkpoint.update(every=1, keep=1)
    with pytest.raises(rpt_jax.UserError, match=r"last step, 3, give no finite gradient.*step 2 is intact"):
        rpt_jax.train(config, tmp_path)
    assert runs.list_checkpoint_steps(tmp_path) == [2]
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(("step_count", "reward"), [(1, "tiny:compute_parity_reward"), (9, "prefix")])
def test_params_diverged_by_finite_gradient_are_not_saved_or_evaluated(config, tmp_path, step_count, reward):
    config.optim.learning_rate = 1e38
    config.train.steps = step_count
    config.task.reward = reward  # Under prefix no group has reward variance, and weight decay alone diverges.
    config.checkpoint.update(every=1, keep=1)
    config.eval.every = config.log.direct_every = 1
    with pytest.raises(rpt_jax.UserError, match="step 0 is intact"):
        rpt_jax.train(config, tmp_path)
    assert runs.list_checkpoint_steps(tmp_path) == [0]
    assert {path.stem for path in (tmp_path / "eval").iterdir()} == {"step_000000"}


def test_consecutive_non_finite_gradients_stop_run_and_keep_last_checkpoint(config, tmp_path, monkeypatch):
    inject_nan_gradients(monkeypatch, {2, 3, 4})
    config.checkpoint.update(every=1, keep=1)
    config.train.steps = 9
    with pytest.raises(rpt_jax.UserError, match=r"not finite 3 times in a row.*step 1 is intact"):
        rpt_jax.train(config, tmp_path)
    assert (runs.list_checkpoint_steps(tmp_path), runs.count_logged_steps(tmp_path)) == ([1], 4)


def test_diverged_model_stops_run_without_reward_variance(config, tmp_path):
    config.optim.learning_rate = 1e38
    config.train.steps = 9
    with pytest.raises(rpt_jax.UserError, match=r"not finite 3 times in a row.*step 0 is intact"):
        rpt_jax.train(config, tmp_path)


def test_newer_format_version_or_corrupt_checkpoint_raises(config, tmp_path, monkeypatch):
    rpt_jax.train(config, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 0)
        with pytest.raises(rpt_jax.UserError, match="checkpoints/3 has format version 1"):
            rpt_jax.train(config, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("rpt_jax.index.index.FORMAT_VERSION", 0)
        with pytest.raises(rpt_jax.UserError, match=r"index has format version 2"):
            rpt_jax.train(config, tmp_path)
    (tmp_path / "checkpoints/3/weights/manifest.ocdbt").write_bytes(b"corrupt")
    with pytest.raises(rpt_jax.UserError, match="checkpoints/3 is damaged"):
        rpt_jax.train(config, tmp_path)
    tiny.update_json(tmp_path / "export/orbax/rpt_jax.json", format_version=2)
    config.model.name = str(tmp_path / "export/orbax")
    with pytest.raises(rpt_jax.UserError, match="format version 2"):
        rpt_jax.score(config)
