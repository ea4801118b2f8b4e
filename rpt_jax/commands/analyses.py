"""The `templates` and `patterns` commands: the paper's two analyses of how a model responds."""

import logging
import os
from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from rpt_jax import files
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.assembly.experiment import SPLIT_KEYS, initialize_config
from rpt_jax.assembly.inputs import find_run_to_evaluate
from rpt_jax.batch import Grade, Problem, SamplingParams
from rpt_jax.distributed import failures
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.errors import UserError
from rpt_jax.evaluation.accuracy import evaluate_task
from rpt_jax.evaluation.patterns import compare_patterns
from rpt_jax.reporting import console, tables
from rpt_jax.rollout.engine import RolloutEngine
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.task.length_limits import fit_thought_length
from rpt_jax.task.protocols import make_protocol
from rpt_jax.task.questions import build_solving_prompt
from rpt_jax.task.templates import BOXED_TEMPLATES
from rpt_jax.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_PAPER_SAMPLE_COUNT, _PAPER_RESPONSE_COUNT = 8, 200


@failures.translate_errors()
def templates(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Measures Random@1 and Pass@k of `model.name` under v0 to v6, and under `task.template` if that is a file."""
    frozen_config = initialize_config(config)
    directory = RunDirectory(files.as_path(workdir))
    if frozen_config.task.protocol != "boxed" or not frozen_config.eval.positions:
        raise UserError("The templates command needs task.protocol=boxed and eval.positions above 0.")
    directory.check_replaceable("templates.json")
    experiment = CorpusExperiment(frozen_config)
    policy, task, task_config = experiment.policy, experiment.eval_task, experiment.config.task
    sample_count = frozen_config.eval.samples if frozen_config.eval.samples > 1 else _PAPER_SAMPLE_COUNT
    protocols = {
        name: make_protocol(task.tokenizer, replace(task_config, template=name), experiment.config.rollout.max_tokens)
        for name in filter(None, [*BOXED_TEMPLATES, task_config.template])
    }
    # One engine, sized for the longest prompt, is compiled once.
    longest = max((protocol.sampling_params for protocol in protocols.values()), key=lambda p: p.max_prompt_tokens)
    engine = _build_fitted_engine(experiment, longest)
    params, results = policy.load_initial_params(), {}
    for name, protocol in protocols.items():
        logger.info(f"Evaluating template {name}")
        results[name] = evaluate_task(policy.model, params, replace(task, protocol=protocol), engine, sample_count)
        del results[name]["records"]
    comparison = {"samples": sample_count, "templates": results}
    console.log_table(tables.build_templates_table(comparison), directory.write_result("templates", comparison))
    return comparison


@failures.translate_errors()
def patterns(config: ConfigDict, workdir: str | os.PathLike[str], responses: int | None = None) -> dict[str, Any]:
    """Compares the run's thoughts at held-out positions with `model.name` solving the held-out documents' problems."""
    frozen_config = initialize_config(config)
    directory = RunDirectory(files.as_path(workdir))
    count = _PAPER_RESPONSE_COUNT if responses is None else responses
    if count < 1 or not (frozen_config.data.heldout_documents or frozen_config.eval.path):
        raise UserError("The patterns command needs --responses and data.heldout_documents above 0.")
    directory.check_replaceable("patterns.json")
    run = find_run_to_evaluate(config, directory)
    experiment = CorpusExperiment(
        replace(frozen_config, eval=replace(frozen_config.eval, positions=count)), run, SPLIT_KEYS
    )
    policy, task = experiment.policy, experiment.eval_task
    tokenizer = task.tokenizer

    problems = task.get_eval_problems()
    step, params = policy.load_params(run)
    engine = policy.build_engine(task.sampling_params, experiment.config.evaluation_rollout)
    thoughts = _generate_texts(engine, params, problems, tokenizer)
    del params  # Two sets may not fit in memory.

    texts = experiment.read_evaluated_problems()[:count]
    questions = [Problem(build_solving_prompt(tokenizer, [{"role": "user", "content": text}])) for text in texts]
    max_prompt_tokens = max(len(question.prompt.ids) for question in questions)
    engine = _build_fitted_engine(experiment, SamplingParams(max_prompt_tokens, 0, frozenset(tokenizer.stop_ids)))
    solutions = _generate_texts(engine, policy.load_initial_params(), questions, tokenizer)

    kinds = compare_patterns(thoughts, solutions, [problem.document for problem in problems])
    result = {"step": step, "kinds": kinds, "next_token": thoughts, "solving": solutions}
    console.log_table(tables.build_patterns_table(result), directory.write_result("patterns", result))
    return result


def _build_fitted_engine(experiment: CorpusExperiment, sampling_params: SamplingParams) -> RolloutEngine:
    """Returns an engine for evaluation whose responses fit the model after prompts other than the run's."""
    config, policy = experiment.config.evaluation_rollout, experiment.policy
    sampling_params = replace(sampling_params, max_thought_tokens=config.max_tokens)
    max_tokens = fit_thought_length(sampling_params, policy.model.architecture.max_positions)
    return policy.build_engine(sampling_params, replace(config, max_tokens=max_tokens))


def _generate_texts(engine: RolloutEngine, params: PyTree, problems: list[Problem], tokenizer: Tokenizer) -> list[str]:
    with engine.load_params(params):
        groups = engine.generate_groups(problems, lambda *_: Grade(), 1)
    return [
        "".join(tokenizer.decode(sequence.sampled_ids) for sequence in group.rollouts[0].sequences) for group in groups
    ]
