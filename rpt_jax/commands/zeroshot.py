"""The `zeroshot` command: MMLU-Pro, SuperGPQA or any questions in their formats."""

import functools
import logging
import os
from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from rpt_jax import files, terminal
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.assembly.inputs import find_run_to_evaluate, open_policy
from rpt_jax.batch import SamplingParams
from rpt_jax.corpus.questions import read_multiple_choice
from rpt_jax.distributed import failures, hosts
from rpt_jax.evaluation import multiple_choice
from rpt_jax.model.inference import compute_continuation_logprobs
from rpt_jax.reporting import console, tables
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.task.length_limits import check_prompt_fits

logger = logging.getLogger(__name__)

_QUESTIONS_PER_SLOT = 4  # Results are saved after each batch, and its longest response leaves slots idle.
_PARSER_VERSION = 2  # Stored answers hold parsed letters, so they are reused only with the same parser.


@failures.translate_errors()
def zeroshot(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Evaluates the run's latest checkpoint, or `model.name` if it has none. Run again, it resumes."""
    frozen_config = initialize_config(config)
    directory = RunDirectory(files.as_path(workdir))
    options = frozen_config.zeroshot
    data = frozen_config.data
    questions = read_multiple_choice(options.path, options.max_questions, data.split, data.split_seed)
    run = find_run_to_evaluate(config, directory)
    policy = open_policy(frozen_config, run)
    tokenizer, max_positions = policy.files.tokenizer, policy.model.architecture.max_positions
    step, params = policy.load_params(run)
    identity: list[Any] = [
        policy.files.fingerprint,
        policy.model.dtype,
        step and directory.config.compute_identity(),
        step,
    ]
    if options.mode == "direct":
        prompts = [multiple_choice.build_direct_prompt(tokenizer, question) for question in questions]
        check_prompt_fits(max(map(len, prompts)), 1, max_positions)
        compute_logprobs = functools.partial(compute_continuation_logprobs, policy.model, params)

        def answer_questions(batch: slice) -> list[multiple_choice.Outcome]:
            return multiple_choice.answer_directly(tokenizer, compute_logprobs, questions[batch], prompts[batch])
    else:
        prompts = [multiple_choice.build_reasoning_prompt(tokenizer, question, max_positions) for question in questions]
        check_prompt_fits(max_prompt_tokens := max(map(len, prompts)), 1, max_positions)
        if max_prompt_tokens + options.max_tokens > max_positions:
            logger.warning(
                f"zeroshot.max_tokens is lowered from {options.max_tokens} to what each prompt leaves of the model's "
                f"{max_positions} positions, which is {max_positions - max_prompt_tokens} tokens for the longest."
            )
        rollout = replace(frozen_config.rollout, max_tokens=min(options.max_tokens, max_positions))
        engine = policy.build_engine(
            SamplingParams(max_prompt_tokens, rollout.max_tokens, frozenset(tokenizer.stop_ids)), rollout
        )
        needs_think_end = frozen_config.task.needs_think_end
        identity += [frozen_config.seed, rollout.temperature, rollout.max_tokens, needs_think_end, _PARSER_VERSION]

        def answer_questions(batch: slice) -> list[multiple_choice.Outcome]:
            with engine.load_params(params):
                inputs = questions[batch], prompts[batch], batch.start
                return multiple_choice.answer_after_reasoning(tokenizer, engine, needs_think_end, *inputs)

    source = files.as_path(options.path).stem
    name = f"zeroshot/{source}_{options.mode}_{files.compute_fingerprint([questions, identity])[:8]}"
    outcomes = hosts.broadcast_json(directory.recover_records(name))
    batch_size = _QUESTIONS_PER_SLOT * (frozen_config.rollout.slots or policy.model.block_sizes.max_slots)
    with terminal.make_progress_bar("Questions", len(questions), "question") as bar:
        bar.update(len(outcomes))
        for start in range(len(outcomes), len(questions), batch_size):
            batch_outcomes = answer_questions(slice(start, start + batch_size))
            directory.append_records(name, batch_outcomes)
            outcomes += batch_outcomes
            bar.update(len(batch_outcomes))

    result = {"questions": source, "mode": options.mode, "step": step} | multiple_choice.summarize_outcomes(
        questions, outcomes
    )
    console.log_table(tables.build_zeroshot_table(result), directory.write_result(name, result))
    return result
