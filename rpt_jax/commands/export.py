"""The `export` command."""

import logging
import os

from ml_collections import ConfigDict

from rpt_jax import files
from rpt_jax.algorithms.state import get_abstract_state
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.assembly.inputs import open_policy, read_prompting
from rpt_jax.distributed import failures
from rpt_jax.storage.checkpoints import Checkpoints
from rpt_jax.storage.run_directory import RunDirectory

logger = logging.getLogger(__name__)


@failures.translate_errors()
def export(config: ConfigDict, workdir: str | os.PathLike[str], step: int | None = None) -> None:
    """Exports the checkpoint at `step`, by default the latest, to `export/hf` and `export/orbax`."""
    frozen_config = initialize_config(config)
    directory = RunDirectory(files.as_path(workdir))
    with Checkpoints(directory.checkpoints) as checkpoints:
        step = checkpoints.select_step(step)
        policy = open_policy(frozen_config, directory)
        policy.check_matches_run(directory)
        params = checkpoints.restore(step, weights=get_abstract_state(policy.model).params)["weights"]
    method = directory.config.read_config()["train"]["method"]
    split = directory.read_result("split")
    provenance = split["provenance"] if split else policy.files.provenance
    description = step, method, provenance, read_prompting(directory)
    policy.files.export(directory.export, policy.model, params, frozen_config.export.dtype, *description)
    logger.info(f"Exported step {step} to {directory.export}/hf and {directory.export}/orbax")
