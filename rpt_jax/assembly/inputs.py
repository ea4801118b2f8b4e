"""Opens a command's model and split: from the run directory where a run exists, and otherwise from the config."""

import logging
from collections.abc import Sequence

from ml_collections import ConfigDict

from rpt_jax.assembly.policy import Policy
from rpt_jax.config.loading import is_config_of_run, load_config
from rpt_jax.config.options import Config
from rpt_jax.config.validation import freeze_config
from rpt_jax.corpus.documents import Corpus
from rpt_jax.corpus.split import SPLIT_VERSION, Split, decode_keys, select_heldout, select_version_1_heldout
from rpt_jax.errors import UserError
from rpt_jax.pretrained.export_directory import MANIFEST_FILE
from rpt_jax.pretrained.pretrained import Pretrained
from rpt_jax.storage.checkpoints import Checkpoints
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.storage.stored_config import CUSTOM_TASK_KEY, RunInputs, StoredConfig
from rpt_jax.task.prompting import Prompting

logger = logging.getLogger(__name__)

SNAPSHOT_DIRECTORY = "model"


def find_latest_step(directory: RunDirectory) -> int | None:
    with Checkpoints(directory.checkpoints) as checkpoints:
        return max(checkpoints.steps, default=None)


def find_run(directory: RunDirectory) -> RunDirectory | None:
    """Returns `directory` if it holds a checkpoint."""
    return None if find_latest_step(directory) is None else directory


def find_run_to_evaluate(config: ConfigDict, directory: RunDirectory, step: int | None = None) -> RunDirectory | None:
    """Like `find_run`, and logs which weights will be scored. Raises for a run's config without checkpoints."""
    if (latest_step := find_latest_step(directory)) is not None:
        logger.info(f"Weights: the checkpoint of step {latest_step if step is None else step} in {directory.path}")
        return directory
    if step is not None:
        raise UserError(f"--step={step}, but {directory.path} has no checkpoint. Check --workdir.")
    if is_config_of_run(config) or (directory.path / "metrics.jsonl").exists():
        raise UserError(
            f"The config or --workdir is that of a run, but {directory.path} has no checkpoint. Check --workdir. "
            "To score another model, or the run's initial one, give --config.model.name and a new --workdir."
        )
    logger.info(f"Weights: model.name={config.model.name}, since {directory.path} has no checkpoint")
    return None


def open_model_files(config: Config, key: str, name: str, run: RunDirectory | None) -> Pretrained:
    """Opens the model that config key `key` names.

    A `run` supplies its own copy of the policy unless `name` is new, and otherwise the commit of a hub model.
    """
    is_policy = key == "model.name"
    is_initial_model = run and is_policy and run.config.is_same_model_name(key, name)
    if run and is_initial_model and (snapshot := Pretrained.open_snapshot(run.path / SNAPSHOT_DIRECTORY)):
        return snapshot
    stored = run.config.read_inputs() if run else RunInputs({})
    init_seed = config.seed if is_policy and config.model.init == "random" else None
    model_files = Pretrained(name, key, stored.revisions.get(name), init_seed, stored.fingerprints.get(key))
    if init_seed is not None and (model_files.directory / MANIFEST_FILE).exists():
        raise UserError(f"model.init=random would discard the weights of the export {name}. Set model.init=pretrained.")
    return model_files


def open_policy(config: Config, run: RunDirectory | None) -> Policy:
    return Policy(config, open_model_files(config, "model.name", config.model.name, run))


def read_prompting(run: RunDirectory) -> Prompting | None:
    """Version 0.1.0 stored none, so it is derived from the config, unless that names a template that is gone."""
    inputs = run.config.read_inputs()
    if inputs.prompting or CUSTOM_TASK_KEY in inputs.fingerprints:
        return Prompting().override(inputs.prompting) if inputs.prompting else None
    try:
        return Prompting.from_config(freeze_config(load_config(run.path / "config.json").to_dict()))
    except UserError as error:
        logger.warning(f"The protocol of {run.path} is unknown: {error}")
        return None


def open_split(
    config: Config, corpus: Corpus, source_bounds: Sequence[int], model_files: Pretrained, run: RunDirectory | None
) -> Split:
    """A run keeps the split that it began with. A new one evaluates no document that its initial model trained on."""
    if run and (stored := run.read_result("split")):
        return Split.from_json(stored)
    count, seed = config.data.heldout_documents, config.data.split_seed
    earlier_keys = decode_keys(model_files.provenance)
    if run and run.config.read_inputs().began_with_format_1:
        return Split.build(corpus, select_version_1_heldout(corpus, count, config.seed), earlier_keys, config.seed, 1)

    is_heldout = select_heldout(corpus, count, seed, source_bounds)
    if not model_files.provenance and (model_files.directory / MANIFEST_FILE).exists():
        original_count, seed = _find_version_1_origin(config, corpus, model_files)
        is_heldout = select_version_1_heldout(corpus, count, seed)
        earlier_keys = corpus.keys[~select_version_1_heldout(corpus, original_count, seed)]
    split = Split.build(corpus, is_heldout, earlier_keys, seed, SPLIT_VERSION)
    if config.eval.positions and not config.eval.path and not split.is_evaluated.any():
        raise UserError(
            f"model.name={config.model.name!r} was trained on all {is_heldout.sum()} held-out documents. Use its data, "
            f"with data.split_seed={model_files.provenance.get('split_seed', seed)}."
        )
    if trained_count := int((split.is_heldout & ~split.is_evaluated).sum()):
        logger.info(f"Not evaluated: {trained_count:,} held-out documents that model.name was trained on")
    return split


def _find_version_1_origin(config: Config, corpus: Corpus, model_files: Pretrained) -> tuple[int, int]:
    """For an export that records no split, returns the held-out count and the seed of the run that wrote it."""
    stored = StoredConfig(model_files.directory.parent.parent / "config.json")
    count, seed = config.data.heldout_documents, config.data.split_seed
    if model_files.directory.parent.name == "export" and (origin_config := stored.read_config()):
        count, seed = origin_config["data"]["heldout_documents"], origin_config["seed"]
        if stored.read_inputs().fingerprints["data.path"] == corpus.fingerprint:
            return count, seed
    logger.warning(
        f"The export {config.model.name} does not record its documents, so they are inferred from seed={seed} and "
        f"data.heldout_documents={count}. To record them, delete the export and run its train command again."
    )
    return count, seed
