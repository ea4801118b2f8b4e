"""Assembles an RLVR run, whose documents are questions."""

import itertools
import logging
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rpt_jax import files
from rpt_jax.assembly.experiment import Experiment
from rpt_jax.assembly.inputs import open_policy, open_split
from rpt_jax.batch import Problem, Stream
from rpt_jax.config.options import Config
from rpt_jax.corpus.documents import Corpus
from rpt_jax.corpus.questions import QuestionSource, read_question_sources
from rpt_jax.corpus.split import SPLIT_VERSION
from rpt_jax.errors import UserError
from rpt_jax.grading.math_grader import MathGrader
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.storage.stored_config import RunInputs
from rpt_jax.task.questions import QuestionTask, build_solving_prompt
from rpt_jax.task.rewards import load_reward_hook
from rpt_jax.task.selection import sample_by_source

logger = logging.getLogger(__name__)


class QuestionExperiment(Experiment):
    def __init__(self, config: Config, run: RunDirectory | None, checked_keys: tuple[str, ...]) -> None:
        super().__init__(config, run, checked_keys)
        reward_hook = load_reward_hook(config.task)
        sources = read_question_sources(config.data)
        corpus = _build_corpus(sources)
        eval_sources = read_question_sources(config.evaluation_data, "eval") if config.uses_eval_path else sources
        self.policy = open_policy(config, run)
        fingerprints = {"model.name": self.policy.files.fingerprint, "data.path": corpus.fingerprint}
        split_version = run.config.read_inputs().split_version if run else SPLIT_VERSION
        self.inputs = self._check_inputs(RunInputs(fingerprints, self.policy.files.revisions, split_version))
        source_bounds = [0, *itertools.accumulate(len(source.questions) for source in sources)]
        self.split = split = open_split(config, corpus, source_bounds, self.policy.files, run)
        sampling_params = self._fit_plain_responses()

        config, tokenizer = self.config, self.policy.files.tokenizer
        problems = self._build_problems(sources)
        training = [problem for problem in problems if not split.is_heldout[problem.document]]
        if config.uses_eval_path:
            eval_corpus = _build_corpus(eval_sources)
            split, heldout = (
                split.hold_out_corpus(eval_corpus),
                self._sample_problems(self._build_problems(eval_sources)),
            )
            eval_set_id = files.compute_fingerprint([eval_corpus.fingerprint, [p.document for p in heldout]])
            heldout = [problem for problem in heldout if split.is_evaluated[problem.document]]
        else:
            heldout, eval_set_id = [problem for problem in problems if split.is_evaluated[problem.document]], ""
            heldout = heldout[: config.eval.positions] if split.version == 1 else self._sample_problems(heldout)
        if not training or (config.eval.positions and not heldout):
            raise UserError(
                f"task.max_context={config.task.max_context} leaves no question to train on or none to evaluate. "
                "Raise it."
            )
        logger.info(
            f"Questions: {len(training):,} to train on and {len(heldout):,} to evaluate. "
            f"Left out: {len(corpus) - len(problems):,} longer than task.max_context."
        )
        grader, source_names = MathGrader(config.task.grading_seconds), [source.name for source in sources]
        self._task = QuestionTask(
            config, tokenizer, sampling_params, training, heldout, grader, source_names, reward_hook
        )

        eval_names = [source.name for source in eval_sources]
        self._eval_task = replace(self._task.for_evaluation(), source_names=eval_names, eval_set_id=eval_set_id)

    @property
    def task(self) -> QuestionTask:
        return self._task

    @property
    def eval_task(self) -> QuestionTask:
        return self._eval_task

    def _sample_problems(self, problems: list[Problem]) -> list[Problem]:
        source_starts = np.flatnonzero(np.diff([problem.source for problem in problems], prepend=-1))
        seed = [self.config.data.split_seed, Stream.EVAL]
        return [
            problems[i]
            for i in sample_by_source(np.arange(len(problems)), self.config.eval.positions, source_starts, seed)
        ]

    def _build_problems(self, sources: Sequence[QuestionSource]) -> list[Problem]:
        """Returns those that fit in `task.max_context`. A problem's document is its question's index in `sources`."""
        questions = [(index, question) for index, source in enumerate(sources) for question in source.questions]
        problems = (
            Problem(build_solving_prompt(self.policy.files.tokenizer, q.messages), q, document, source=source)
            for document, (source, q) in enumerate(questions)
        )
        return [problem for problem in problems if len(problem.prompt.ids) <= self.config.task.max_context]


def _build_corpus(sources: Sequence[QuestionSource]) -> Corpus:
    """Two records are duplicates if they ask the same, however they spell the answer."""
    questions = [question for source in sources for question in source.questions]
    return Corpus(
        lambda: (["\n".join(message["content"] for message in q.messages), *q.answers] for q in questions),
        get_identity=operator.itemgetter(0),
    )
