"""Converts a user's options to a `Config`, or raises an error that names the invalid option."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from rpt_jax.config.options import (
    ENTROPY_TOP_K,
    HOOK,
    INFORMATION_GAIN,
    LIKELIHOOD_REWARDS,
    OPTIONS,
    Config,
    Option,
    find_option,
    flatten_config,
    is_hook,
)
from rpt_jax.errors import UserError

_ORDER_KEYS = ("train.positions_per_document", "train.curriculum")
_POSITION_KEYS = ("train.next_token_weight", *_ORDER_KEYS)
_THRESHOLD_KEYS = ("task.entropy_threshold", "task.top_fraction")
_FORCE_ANSWER_KEYS = ("rollout.force_answer", "eval.force_answer")
_CORPUS_KEYS = ("proxy.name", "proxy.heldout", "data.fields", "data.weights", "data.text_unit", "task.selection")
# With the (key, value) on the left, the options with these prefixes have no effect, so changing them is an error.
_IGNORED_PREFIXES: dict[tuple[str, Any], tuple[str, ...]] = {
    ("train.method", "ntp"): (
        "task.reward",
        *_POSITION_KEYS,
        "grpo.",
        "train.dynamic_from",
        "train.max_staleness",
        "train.final_budget_share",
    ),
    ("train.method", "rlvr"): (
        *_CORPUS_KEYS,
        *_POSITION_KEYS,
        *_FORCE_ANSWER_KEYS,
        "eval.fields",
        "task.protocol",
        "task.template",
        "train.format_steps",
    ),
    ("eval.path", ""): ("eval.fields", "eval.split"),
    ("train.format_steps", 0): ("train.demonstrations_path", "train.format_next_token_weight"),
    ("task.protocol", "continue"): _FORCE_ANSWER_KEYS,
    ("task.protocol", "thought_prefix"): _FORCE_ANSWER_KEYS,
    **{("task.reward", name): ("grpo.average",) for name in LIKELIHOOD_REWARDS},
    ("task.selection", "prioritized"): _ORDER_KEYS,
    ("task.selection", "random"): (*_THRESHOLD_KEYS, "train.curriculum"),
    ("task.selection", "one_per_document"): (*_THRESHOLD_KEYS, *_ORDER_KEYS),
    ("task.selection", HOOK): _THRESHOLD_KEYS,
    ("train.curriculum", "easy_to_hard"): ("train.positions_per_document",),
}
_TYPE_NAMES = {int: "a whole number", float: "a finite number", str: "text"}


def freeze_config(options: Mapping[str, Any]) -> Config:
    """Validates the nested or flat `options`, and gives the others their defaults."""
    sections: dict[str, dict[str, Any]] = {"": {}}
    for key, value in flatten_config(options).items():
        section, _, name = key.rpartition(".")
        sections.setdefault(section, {})[name] = parse_value(key, value)
    config = Config(**sections.pop(""))
    for section, values in sections.items():
        config = _replace_section(config, section, **values)
    _check_combinations(config)
    flat = flatten_config(config)
    for key, cause in _find_ignored_options(flat).items():
        default = OPTIONS[key].default
        raise UserError(
            f"{key}={flat[key]!r} has no effect with {cause}={flat[cause]}. Set it to {default!r}, or change {cause}."
        )
    if config.task.reward in LIKELIHOOD_REWARDS and config.grpo.advantage == OPTIONS["grpo.advantage"].default:
        config = _replace_section(config, "grpo", advantage="leave_one_out")  # It has the scale of the answer's term.
    # The lengths of the schedules are stored, so that raising `train.steps` cannot change them in a resumed run.
    train = config.train
    if config.optim.schedule != "constant" and not config.optim.decay_steps:
        config = _replace_section(config, "optim", decay_steps=train.steps)
    if (train.final_budget_share < 1 or train.curriculum != "off") and not train.schedule_steps:
        config = _replace_section(config, "train", schedule_steps=train.steps)
    return config


def _replace_section(config: Config, section: str, **values: Any) -> Config:
    return dataclasses.replace(config, **{section: dataclasses.replace(getattr(config, section), **values)})


def parse_value(key: str, value: Any) -> Any:
    """Returns `value` in the type that `Config` holds for option `key`."""
    option = find_option(key)
    if isinstance(option.default, dict):
        return _parse_json_object(key, value)
    if option.item_type is None:
        return _parse_scalar(key, option, type(option.default), value)
    if isinstance(value, str) and option.item_type is not str:
        value = _split_numbers(key, option.item_type, value)
    if isinstance(value, list | tuple):
        items = tuple(_parse_scalar(f"An entry of {key}", option, option.item_type, item) for item in value)
        return items or option.default
    item = _parse_scalar(key, option, option.item_type, value)
    return item if option.item_type is str else (item,)


def _parse_scalar(name: str, option: Option, value_type: type, value: Any) -> Any:
    if value_type is float and type(value) is int:
        value = float(value)
    if value_type is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, value_type) or (isinstance(value, float) and not math.isfinite(value)):
        requirement = _TYPE_NAMES[value_type]
    elif not (requirement := _find_violated_limit(option, value)):
        return value
    raise UserError(f"{name} is {value!r} but must be {requirement}. ({option.meaning})")


def _find_violated_limit(option: Option, value: Any) -> str:
    if option.choices and (HOOK if is_hook(value) else value) not in option.choices:
        return "one of " + ", ".join(option.choices)
    if option.min is not None and value < option.min:
        return f"at least {option.min}"
    if option.max is not None and value > option.max:
        return f"at most {option.max}"
    if option.above is not None and value <= option.above:
        return f"above {option.above}"
    return ""


def _split_numbers(key: str, item_type: type, text: str) -> list[Any]:
    try:
        return [item_type(item) for item in text.strip().removesuffix(",").split(",")] if text.strip() else []
    except ValueError:
        numbers = "whole numbers" if item_type is int else "numbers"
        raise UserError(f"{key} is {text!r} but must be {numbers} with commas, as in 3,1.") from None


def _parse_json_object(key: str, value: Any) -> dict[str, Any]:
    """Round-trips `value` through JSON, so that a resumed run reads the same values from `config.json`."""
    try:
        parsed = json.loads(value or "{}") if isinstance(value, str) else value
        parsed = json.loads(json.dumps(parsed, allow_nan=False, default=os.fspath))
    except (TypeError, ValueError) as error:
        raise UserError(f"{key} is {value!r} but must be a JSON object: {error}.") from None
    if not isinstance(parsed, dict):
        raise UserError(f'{key} is {value!r} but must be a JSON object, such as {{"weight": 0.1}}.')
    return parsed


def _check_combinations(config: Config) -> None:
    if not config.model.name:
        raise UserError("model.name is empty. Set it to a hub id or a model directory.")
    if config.task.entropy_threshold >= math.log(ENTROPY_TOP_K):
        raise UserError(
            f"task.entropy_threshold={config.task.entropy_threshold} keeps no position: entropy is at most "
            f"ln {ENTROPY_TOP_K} = {math.log(ENTROPY_TOP_K):.2f}. Lower it; 1.0 is usual."
        )
    if config.task.protocol == "boxed" and config.rollout.max_tokens == 0:
        raise UserError("rollout.max_tokens=0 leaves no room for a box. Raise it, or use task.protocol=continue.")
    if config.train.method == "rlvr" and config.task.reward != "prefix" and not is_hook(config.task.reward):
        raise UserError(f"task.reward={config.task.reward!r} has no effect with train.method=rlvr. Give {HOOK}.")
    if config.train.method == "ntp" and config.task.selection == "prioritized":
        raise UserError("task.selection='prioritized' has no effect with train.method=ntp. Set it to 'entropy'.")
    if 0 < config.train.max_staleness < config.grpo.updates_per_batch:
        raise UserError(
            f"train.max_staleness={config.train.max_staleness} counts updates, and one step has "
            f"grpo.updates_per_batch={config.grpo.updates_per_batch}. Set it to 0, or to at least that."
        )
    _check_reward(config)
    if config.eval.positions and not (config.data.heldout_documents or config.eval.path):
        raise UserError("data.heldout_documents=0 leaves nothing to evaluate. Raise it, or set eval.positions=0.")
    if -1 < config.eval.temperature < 0:
        raise UserError(f"eval.temperature is {config.eval.temperature} but must be -1, or at least 0.")
    cluster = config.cluster
    if cluster.processes > 1 and not re.fullmatch(r".+:\d+", cluster.coordinator):
        raise UserError(f"cluster.coordinator is {cluster.coordinator!r} but must be host:port of process 0.")
    if (cluster.coordinator or cluster.process_id) and cluster.process_id >= cluster.processes:
        raise UserError(f"cluster.processes={cluster.processes} must exceed cluster.process_id={cluster.process_id}.")


def _check_reward(config: Config) -> None:
    task, advantage = config.task, config.grpo.advantage
    if not task.samples_answer and (task.protocol == "boxed" or not config.rollout.max_tokens):
        raise UserError(
            f"task.reward={task.reward} needs task.protocol=continue or thought_prefix, and rollout.max_tokens above 0."
        )
    if task.reward == "expected_accuracy" and task.answer_tokens > 1:
        raise UserError("task.reward=expected_accuracy needs task.answer_tokens=1. For more, use log_likelihood.")
    is_fixed = advantage == "centred" or (is_hook(advantage) and task.reward == "marginal_log_likelihood")
    if task.reward in LIKELIHOOD_REWARDS and is_fixed:
        raise UserError(
            f"grpo.advantage={advantage!r} cannot be used with task.reward={task.reward}. Set it to leave_one_out."
        )


def check_learning_rate_schedule(config: Config) -> None:
    """Raises if `train.steps` extends past the end of a schedule that decays to 0."""
    optim, steps = config.optim, config.train.steps
    if optim.schedule != "constant" and not optim.final_rate_share and steps > optim.decay_steps:
        raise UserError(
            f"train.steps={steps} exceeds optim.decay_steps={optim.decay_steps}, after which optim.schedule="
            f"{optim.schedule} has learning rate 0. Lower train.steps, or start a new run from this one's export."
        )


def reset_ignored_options(flat: dict[str, Any]) -> dict[str, Any]:
    """Resets the options that would have no effect, and then any that had an effect only through those."""
    ignored = _find_ignored_options(flat)
    return reset_ignored_options(flat | {key: OPTIONS[key].default for key in ignored}) if ignored else flat


def _find_ignored_options(flat: dict[str, Any]) -> dict[str, str]:
    """Maps each option that differs from its default and has no effect to the option that is the cause."""
    rules = [
        (cause, prefixes)
        for (cause, value), prefixes in _IGNORED_PREFIXES.items()
        if value == (HOOK if is_hook(flat[cause]) else flat[cause])
    ]
    if flat["task.reward"] != INFORMATION_GAIN:
        rules.append(("task.reward", ("rlp.",)))
    if not is_hook(flat["task.reward"]):
        rules.append(("task.reward", ("task.reward_kwargs",)))
    changed_keys = [key for key, value in flat.items() if value != OPTIONS[key].default]
    return {key: cause for cause, prefixes in rules for key in changed_keys if key.startswith(prefixes)}
