"""`load_model`: a model on this machine's devices, for use from Python."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from etils import epath

from rpt_jax import files
from rpt_jax.assembly.inputs import open_policy, read_prompting
from rpt_jax.assembly.policy import Policy
from rpt_jax.config import records
from rpt_jax.config.options import Config
from rpt_jax.config.validation import parse_value
from rpt_jax.distributed import failures, runtime
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.errors import UserError
from rpt_jax.evaluation.generation import Generator, Prediction
from rpt_jax.model.inference import compute_token_logprobs
from rpt_jax.model.transformer import Transformer
from rpt_jax.pretrained.pretrained import Pretrained
from rpt_jax.storage.checkpoints import Checkpoints
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.task.prompting import Prompting
from rpt_jax.tokenizer.tokenizer import Tokenizer

# The keys that define a run's model. The others, such as its mesh and dtype, may not suit this machine.
_MODEL_KEYS = ("name", "init", "lora_rank", "lora_alpha")


@dataclass(frozen=True, eq=False)
class LoadedModel:
    policy: Policy = field(repr=False)
    variables: PyTree = field(repr=False)
    prompting: Prompting | None  # How it was trained, if it records that.

    @property
    def tokenizer(self) -> Tokenizer:
        return self.policy.files.tokenizer

    @property
    def model(self) -> Transformer:
        return self.policy.model

    @failures.translate_errors()
    def generate_prediction(self, text: str, *, seed: int = 0, **options: Any) -> Prediction:
        """Returns the model's thought about `text`, and its prediction of what follows, in its recorded protocol.

        `options`, such as `temperature=0` or `max_tokens=64`, replace the fields of `prompting`.
        """
        if not isinstance(text, str) or not text or re.search("[\ud800-\udfff]", text):
            raise UserError(f"text must be a non-empty string of valid Unicode, but is {text!r:.60}.")
        max_context = min(Prompting().max_context, self.model.architecture.max_positions // 2)
        prompting = (self.prompting or Prompting(max_context=max_context)).override(options)
        generator = Generator(self.model, self.variables, self.tokenizer, prompting, self.policy.build_engine)
        return generator.generate_prediction(text, parse_value("seed", seed))

    @failures.translate_errors()
    def compute_logprobs(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns the log-probability of each of `ids[1:]` given the ids before it, over the tokenizer's vocabulary."""
        token_ids = self.tokenizer.validate_ids(ids, "ids")
        if len(token_ids) < 2:
            return np.zeros(0, np.float32)
        input_ids, target_ids = token_ids[:-1], token_ids[1:]
        positions = np.arange(len(input_ids), dtype=np.int32)
        return compute_token_logprobs(self.model, self.variables, [input_ids], [positions], [target_ids], [1.0])[0]


@failures.translate_errors()
def load_model(name: str | os.PathLike[str]) -> LoadedModel:
    """Loads a hub id, a Hugging Face directory, an export, or the latest checkpoint of a run directory."""
    runtime.initialize_runtime(Config().cluster)
    if os.fspath(name) and (run := _open_run(files.as_path(name))):
        return _load_run(run)
    policy = Policy(Config(), Pretrained(os.fspath(name), "name"))
    prompting, directory = policy.files.prompting, policy.files.directory
    if not prompting and directory.parent.name == "export" and (run := _open_run(directory.parent.parent)):
        prompting = read_prompting(run)  # An export of version 0.1.0, still in its run directory.
    return LoadedModel(policy, policy.load_inference_params(), prompting)


def _open_run(path: epath.Path) -> RunDirectory | None:
    config_path = path / "config.json"
    return RunDirectory(path) if config_path.exists() and "fingerprints" in files.read_json(config_path) else None


def _load_run(run: RunDirectory) -> LoadedModel:
    config_path = run.path / "config.json"
    stored = records.resolve_paths(records.read_record(config_path), config_path)
    model_options = {key: stored[f"model.{key}"] for key in _MODEL_KEYS if f"model.{key}" in stored}
    config = Config(seed=stored["seed"], model=replace(Config().model, **model_options))
    with Checkpoints(run.checkpoints) as checkpoints:
        if not checkpoints.steps:
            raise UserError(f"The run in {run.path} has no checkpoint. Train first, or load its export/hf.")
        policy = open_policy(config, run)
        if policy.files.fingerprint != run.config.read_inputs().fingerprints["model.name"]:
            raise UserError(
                f"model.name={config.model.name!r} has changed since the run in {run.path} started. "
                "Restore it, or load the run's export/hf."
            )
        variables = policy.restore_variables(checkpoints, checkpoints.steps[-1])
    return LoadedModel(policy, variables, read_prompting(run))
