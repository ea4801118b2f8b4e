"""The `generate` command."""

import logging
from collections.abc import Collection

from ml_collections import ConfigDict

from rpt_jax import terminal
from rpt_jax.commands.loaded_model import load_model
from rpt_jax.config.options import flatten_config
from rpt_jax.config.validation import freeze_config
from rpt_jax.errors import UserError
from rpt_jax.evaluation.generation import Prediction
from rpt_jax.task.prompting import Prompting
from rpt_jax.task.templates import find_template

logger = logging.getLogger(__name__)
_FIELDS_BY_KEY = {f"task.{name}": name for name in vars(Prompting())} | {
    f"{section}.{name}": name for section in ("rollout", "eval") for name in ("max_tokens", "temperature")
}


def generate(name: str, text: str, options: ConfigDict, flag_keys: Collection[str], has_config: bool) -> Prediction:
    """Logs what the model or run `name` thinks about `text`, and predicts.

    The `flag_keys` of `options` override the model's recorded protocol. If it has none and the user gave a config,
    all of `options` apply.
    """
    if unused_keys := set(flag_keys) - {*_FIELDS_BY_KEY, "seed", "model.name"}:
        raise UserError(f"generate does not take --config.{min(unused_keys)}.")
    config = freeze_config(options.to_dict())
    model = load_model(name)
    if has_config and not model.prompting:
        values = vars(Prompting.from_config(config))
    else:
        flat = flatten_config(config)
        values = {_FIELDS_BY_KEY[key]: flat[key] for key in flag_keys if key in _FIELDS_BY_KEY}
        values |= {"template": find_template(config.task)} if "template" in values else {}
    result = model.generate_prediction(text, seed=config.seed, **values)
    logger.info(f"Thought:\n{result.thought}\n\nPrediction: {terminal.quote_text(result.prediction)}")
    return result
