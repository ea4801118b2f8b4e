"""Reads the runs to compare, and groups them by config."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from etils import epath

from rpt_jax.config.options import HOOK_KEYS, OPTIONS, flatten_config
from rpt_jax.config.validation import parse_value
from rpt_jax.errors import UserError
from rpt_jax.storage.compute_log import read_warm_up_flops
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.storage.stored_config import CUSTOM_TASK_KEY

# These change how a run is executed, logged or analysed, and not what it learns or how that is scored.
_IGNORED_PREFIXES = (
    *("seed", "mesh.", "cluster.", "checkpoint.", "log.", "export.", "price.", "zeroshot.", "sweep."),
    *("model.remat", "model.attention", "rollout.slots", "rollout.cache_tokens", "rollout.tensor", "optim.max_skipped"),
    *("train.microbatch_tokens", "train.max_logprob_gap", "train.accept_code", "eval.every", "eval.steps"),
)
_MODEL_KEYS = ("model.name", "proxy.name", "proxy.heldout_name")


@dataclass(frozen=True, eq=False)
class Run:
    path: epath.Path
    options: dict[str, Any]
    fingerprints: dict[str, str]
    split_version: int
    series: list[list[dict[str, Any]]]  # Its evaluations, as `RunDirectory.read_evaluation_series` groups them.
    flops: list[float]  # Of training, up to each step from 0.

    @classmethod
    def read(cls, directory: RunDirectory) -> Self:
        if not (stored := flatten_config(directory.config.read_config())):
            raise UserError(f"{directory.path} holds no run or sweep. Pass the directory that was its --workdir.")
        flops = list(itertools.accumulate(directory.read_step_flops(), initial=read_warm_up_flops(directory)))
        if not (series := directory.read_evaluation_series()):
            raise UserError(f"{directory.path} has no evaluation. Run the eval command on it.")
        options = {key: parse_value(key, stored.get(key, option.default)) for key, option in OPTIONS.items()}
        inputs = directory.config.read_inputs()
        return cls(directory.path, options, inputs.fingerprints, inputs.split_version, series, flops)

    @property
    def seed(self) -> int:
        return self.options["seed"]

    def get_identity(self, key: str) -> Any:
        """Returns what two runs share if option `key` means the same in both: for a file or model, its content."""
        is_seeded_model = key in _MODEL_KEYS and self.options["model.init"] == "random"
        if key not in self.fingerprints or is_seeded_model:
            return self.options.get(key)
        if key in (*HOOK_KEYS, "data.weights"):
            return self.options[key], self.fingerprints[key]
        return self.fingerprints[key]


def read_runs(paths: Iterable[epath.Path]) -> Iterator[Run]:
    """A sweep's directory stands for its runs."""
    for path in paths:
        directory = RunDirectory(path, uses_checkpoints=False)
        if sweep := directory.read_result("sweep"):
            yield from read_runs(path / name for name in sweep["sweep_runs"])
        else:
            yield Run.read(directory)


def find_differing_keys(runs: Sequence[Run]) -> list[str]:
    """A proxy that is the model itself differs whenever the model does, and is then not named."""
    keys = [key for key in (*OPTIONS, CUSTOM_TASK_KEY) if not key.startswith(_IGNORED_PREFIXES)]
    keys = [key for key in keys if not key.startswith("proxy.") or any(run.options[key] for run in runs)]
    return [key for key in keys if any(run.get_identity(key) != runs[0].get_identity(key) for run in runs)]


def group_by_config(runs: Sequence[Run], differing_keys: Sequence[str]) -> list[list[Run]]:
    """Returns each config's runs, sorted by seed. The configs are in the order of their first runs."""
    groups: dict[str, dict[int, Run]] = {}
    for run in runs:
        group = groups.setdefault(repr(list(map(run.get_identity, differing_keys))), {})
        if run.seed in group:
            raise UserError(
                f"{group[run.seed].path} and {run.path} have the same config and seed={run.seed}, so they are not "
                "independent. Give only one of them."
            )
        group[run.seed] = run
    return [[group[seed] for seed in sorted(group)] for group in groups.values()]


def describe_option(run: Run, key: str, runs: Sequence[Run]) -> Any:
    """Returns the option's value, with a digest of its content if another of `runs` has other content by that name."""
    value = run.options.get(key, "")
    if any(other.options.get(key, "") == value and other.get_identity(key) != run.get_identity(key) for other in runs):
        return f"{value} ({run.fingerprints.get(key, 'unknown')[:7]})"
    return value
