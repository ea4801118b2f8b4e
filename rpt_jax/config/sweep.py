"""Expands a config's `sweep` options into the configs of its runs."""

import copy
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rpt_jax.config.loading import default_config, set_option
from rpt_jax.config.options import SweepConfig, flatten_config
from rpt_jax.config.validation import check_learning_rate_schedule, freeze_config, parse_value
from rpt_jax.errors import UserError
from rpt_jax.files import compute_fingerprint

_MAX_NAME_LENGTH = 100


class SweepEntry(NamedTuple):
    name: str  # Its run directory, relative to the sweep's. It does not depend on the other entries.
    options: ConfigDict


def expand_sweep(options: ConfigDict) -> list[SweepEntry]:
    """Returns the validated entries. All configs take a seed before the next seed starts."""
    sweep = SweepConfig(
        **{name: parse_value(f"sweep.{name}", value) for name, value in options.to_dict()["sweep"].items()}
    )
    if sweep == SweepConfig():
        raise UserError("The config lists no sweep. Set sweep.variations, sweep.grid or sweep.seeds.")
    entries: list[SweepEntry] = []
    for seed, (name, overrides) in itertools.product(sweep.seeds or [options.seed], _list_configs(sweep)):
        # The memo gives the copy an empty sweep.
        entry = SweepEntry(f"{name}/seed_{seed}", copy.deepcopy(options, {id(options.sweep): default_config().sweep}))
        try:
            if fixed_keys := [key for key in overrides if key == "seed" or key.startswith(("sweep.", "cluster."))]:
                raise UserError(f"{fixed_keys[0]} cannot be varied. List seeds in sweep.seeds.")
            for key, value in (overrides | {"seed": seed}).items():
                set_option(entry.options, key, value)
            check_learning_rate_schedule(freeze_config(entry.options.to_dict()))
        except UserError as error:
            raise UserError(f"In the sweep's entry {entry.name}: {error}") from None
        if entry.name.casefold() in (other.name.casefold() for other in entries):
            raise UserError(f"The sweep has two entries called {entry.name}. Remove or rename one.")
        entries.append(entry)
    return entries


def _list_configs(sweep: SweepConfig) -> list[tuple[str, dict[str, Any]]]:
    """Returns the directory name and the options of each variation at each point of the grid."""
    if invalid_names := [name for name, value in sweep.variations.items() if not isinstance(value, Mapping)]:
        raise UserError(f"sweep.variations[{invalid_names[0]!r}] must be a dictionary of options.")
    grid = flatten_config(sweep.grid)
    if invalid_keys := [key for key, values in grid.items() if not isinstance(values, list) or not values]:
        raise UserError(f"sweep.grid[{invalid_keys[0]!r}] must be a non-empty list of values.")
    configs = []
    for (name, variation), values in itertools.product(
        (sweep.variations or {"": {}}).items(), itertools.product(*grid.values())
    ):
        point, overrides = dict(zip(grid, values, strict=True)), flatten_config(variation)
        if common_keys := point.keys() & overrides.keys():
            raise UserError(f"Both sweep.grid and sweep.variations[{name!r}] set {min(common_keys)}. Remove one.")
        parts = [
            name,
            *(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in point.items()),
        ]
        configs.append((_make_directory_name("+".join(filter(None, parts)) or "base"), overrides | point))
    return configs


def _make_directory_name(text: str) -> str:
    """A name that had to be changed gets a digest, so that it stays unique."""
    name = re.sub(r"^[.-]|[^\w.=+-]", "_", text, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    return (
        name if name == text and name not in ("comparison", "sweep.json") else f"{name}_{compute_fingerprint(text)[:6]}"
    )
