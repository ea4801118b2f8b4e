"""Reinforcement Pre-Training in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from rpt_jax.batch import Problem, Prompt, Rollout, RolloutGroup
from rpt_jax.config.loading import SAMPLE_CORPUS, default_config, load_config
from rpt_jax.errors import Interrupted, UserError
from rpt_jax.grading.verifier import extract_prediction, prefix_reward
from rpt_jax.logs import install_default_handler

if TYPE_CHECKING:
    from rpt_jax.commands.analyses import patterns, templates
    from rpt_jax.commands.check import check
    from rpt_jax.commands.compare import compare
    from rpt_jax.commands.evaluate import evaluate
    from rpt_jax.commands.export import export
    from rpt_jax.commands.loaded_model import load_model
    from rpt_jax.commands.plan import plan
    from rpt_jax.commands.price import price
    from rpt_jax.commands.report import report, scaling
    from rpt_jax.commands.sweep import sweep
    from rpt_jax.commands.train import score, train
    from rpt_jax.commands.zeroshot import zeroshot
    from rpt_jax.evaluation.multiple_choice import parse_choice
    from rpt_jax.grading.math_grader import grade_answer
    from rpt_jax.qualification.command import qualify
    from rpt_jax.task.interface import Task
    from rpt_jax.tokenizer.tokenizer import load_tokenizer

__all__ = [
    "SAMPLE_CORPUS",
    "Interrupted",
    "Problem",
    "Prompt",
    "Rollout",
    "RolloutGroup",
    "Task",
    "UserError",
    "check",
    "compare",
    "default_config",
    "evaluate",
    "export",
    "extract_prediction",
    "grade_answer",
    "load_config",
    "load_model",
    "load_tokenizer",
    "parse_choice",
    "patterns",
    "plan",
    "prefix_reward",
    "price",
    "qualify",
    "report",
    "scaling",
    "score",
    "sweep",
    "templates",
    "train",
    "zeroshot",
]

# These are imported on first use, so that `--help` and an invalid option do not wait for JAX.
_LAZY_MODULES = {
    "Task": "task.interface",
    "check": "commands.check",
    "compare": "commands.compare",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "grade_answer": "grading.math_grader",
    "load_model": "commands.loaded_model",
    "load_tokenizer": "tokenizer.tokenizer",
    "parse_choice": "evaluation.multiple_choice",
    "patterns": "commands.analyses",
    "plan": "commands.plan",
    "price": "commands.price",
    "qualify": "qualification.command",
    "report": "commands.report",
    "scaling": "commands.report",
    "score": "commands.train",
    "sweep": "commands.sweep",
    "templates": "commands.analyses",
    "train": "commands.train",
    "zeroshot": "commands.zeroshot",
}

install_default_handler()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'rpt_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rpt_jax.{_LAZY_MODULES[name]}"), name)
