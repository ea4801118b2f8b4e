"""Assembles a run on a corpus: RPT, or its next-token control."""

import functools
import itertools
import logging
from dataclasses import replace

import numpy as np

from rpt_jax import files, hub
from rpt_jax.algorithms.state import TrainState
from rpt_jax.assembly.experiment import ALL_KEYS, Experiment
from rpt_jax.assembly.inputs import open_model_files, open_policy, open_split
from rpt_jax.assembly.policy import Policy
from rpt_jax.config.options import Config, is_hook
from rpt_jax.corpus.demonstrations import read_demonstrations
from rpt_jax.corpus.document_sources import get_source_bounds, open_sources
from rpt_jax.corpus.documents import Corpus, concatenate_sources, join_fields
from rpt_jax.corpus.split import SPLIT_VERSION, Split
from rpt_jax.distributed import hosts
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.errors import UserError
from rpt_jax.hooks import Hook
from rpt_jax.index.builder import build_index
from rpt_jax.index.index import Index
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.storage.stored_config import RunInputs
from rpt_jax.task.contamination import find_contaminated
from rpt_jax.task.length_limits import check_prompt_fits, fit_lengths
from rpt_jax.task.next_token import NextTokenTask
from rpt_jax.task.positions import Positions
from rpt_jax.task.protocols import make_protocol
from rpt_jax.task.rewards import load_reward_hook
from rpt_jax.task.selection import (
    CONTAMINATED,
    check_evaluation_positions,
    sample_evaluation_positions,
    select_positions,
)
from rpt_jax.task.templates import find_template
from rpt_jax.training.next_token_trainer import NextTokenTrainer, Passages
from rpt_jax.training.records import build_document_record
from rpt_jax.training.trainer import StepFn
from rpt_jax.training.warm_up import WarmUpDataset, run_warm_up

logger = logging.getLogger(__name__)

_PROXY_KEYS = ("proxy.name", "proxy.heldout_name")


class CorpusExperiment(Experiment):
    split: Split

    def __init__(
        self, config: Config, run: RunDirectory | None = None, checked_keys: tuple[str, ...] = ALL_KEYS
    ) -> None:
        if config.train.method == "rlvr":
            raise UserError("This command needs a corpus, and train.method=rlvr reads questions.")
        super().__init__(config, run, checked_keys)
        self._reward_hook = load_reward_hook(config.task)
        selection = config.task.selection
        self._selection_hook = Hook.load("task.selection", selection) if is_hook(selection) else None
        self._sources = open_sources(config.data) if config.data.path or not config.eval.path else []
        self._eval_sources = open_sources(config.evaluation_data, "eval") if config.uses_eval_path else []
        if not run:  # A wrong name then fails before a long read, and bad data before the weights are downloaded.
            hub.resolve_model_directory(config.model.name)
        demonstrations_path = config.train.demonstrations_path
        self.demonstrations = read_demonstrations(demonstrations_path) if demonstrations_path else []
        self._eval_corpus = concatenate_sources(self._eval_sources)
        self._corpus = concatenate_sources(self._sources)
        self._source_bounds = get_source_bounds(self._sources)

        self.policy = open_policy(config, run)
        tokenizer = self.policy.files.tokenizer
        requested_params = make_protocol(tokenizer, config.task, config.rollout.max_tokens).sampling_params
        self.inputs = self._check_inputs(self._identify_inputs())
        self.split = open_split(config, self._corpus, self._source_bounds, self.policy.files, run)
        self.config = fit_lengths(config, requested_params, self.policy.model.architecture.max_positions)
        self._protocol = make_protocol(tokenizer, self.config.task, self.config.rollout.max_tokens)
        self.sampling_params = self._protocol.sampling_params

    @functools.cached_property
    def task(self) -> NextTokenTask:
        """The task on the run's index, or on a new one if there is none or it is damaged."""
        self._check_can_score()
        if not (index := self._run and self._run.read_index()):
            if self._run:  # The proxies were identified by name only.
                fingerprints = self.inputs.fingerprints | {
                    key: proxy.files.fingerprint for key, proxy in self._proxies.items()
                }
                self._run.config.check_same_run(self.requested_config, fingerprints, ("proxy.",))
            index = self.score_corpus()
        task = self.build_task(index)
        if not self._eval_sources:
            self._check_evaluation_positions(task)
        return task

    @functools.cached_property
    def eval_task(self) -> NextTokenTask:
        """Under `eval.path`, a task on those sources, less the positions whose text the model trains on."""
        if not self._eval_sources:
            return self.task.for_evaluation()
        self._check_can_score()
        corpus, tokenizer = self._eval_corpus, self.policy.files.tokenizer
        config = replace(self.config, data=self.config.evaluation_data)
        index = self._build_index(corpus, self._proxies["proxy.heldout_name"])
        split, source_bounds = self.split.hold_out_corpus(corpus), get_source_bounds(self._eval_sources)
        selection = sample_evaluation_positions(index, split, tokenizer, config, self._selection_hook, source_bounds)
        sample = selection.heldout
        eval_set_id = files.compute_fingerprint([corpus.fingerprint, tokenizer.fingerprint, sample.tolist()])
        training_documents = itertools.compress(self._corpus.read_documents(), ~self.split.is_evaluated)
        texts = itertools.chain(map(join_fields, training_documents), self._list_demonstration_texts())
        is_excluded = find_contaminated(sample, index, split.is_evaluated, texts, tokenizer)
        is_excluded |= ~split.is_evaluated[index.locate_offsets(sample)[0]]
        selection.statistics.excluded_counts[CONTAMINATED] = excluded_count = int(is_excluded.sum())
        for source in self._eval_sources:
            logger.info(source.format_summary())
        logger.info(
            f"eval.path: {len(sample) - excluded_count:,} positions to evaluate. "
            f"Left out: {excluded_count:,} whose text is trained on."
        )
        positions = Positions(index, selection._replace(heldout=sample[~is_excluded]), split, source_bounds, config)
        source_names = [source.name for source in self._eval_sources]
        task = NextTokenTask(config, index, positions, self._protocol, source_names, eval_set_id=eval_set_id)
        self._check_evaluation_positions(task)
        return task.for_evaluation()

    def score_corpus(self) -> Index:
        """Returns the index. A selection that reads no entropies needs those of the held-out documents only."""
        if not self._sources:
            raise UserError("data.path is empty, and only evaluation can do without it. Set it to the corpus.")
        is_heldout = self.split.is_heldout
        proxy, heldout_proxy = self._proxies.values()
        scores_all = self.config.task.needs_entropies
        index = self._build_index(self._corpus, proxy if scores_all else None)
        if (scores_all and not self.config.proxy.heldout_name) or not is_heldout.any():
            return index
        heldout_index = self._build_index(self._corpus.select_documents(is_heldout), heldout_proxy)
        return Index(index.paths, heldout_index, np.flatnonzero(is_heldout).tolist())

    def build_task(self, index: Index) -> NextTokenTask:
        tokenizer, texts = self.policy.files.tokenizer, self._list_demonstration_texts()
        selection = select_positions(
            index, self.split, tokenizer, self.config, texts, self._selection_hook, self._source_bounds
        )
        hosts.check_agreement(
            {"task.selection": f"{len(selection.training)} positions, at offsets summing to {selection.training.sum()}"}
        )
        positions = Positions(index, selection, self.split, self._source_bounds, self.config)
        self._log_corpus(index, positions)
        source_names = [source.name for source in self._sources]
        return NextTokenTask(self.config, index, positions, self._protocol, source_names, self._reward_hook)

    def build_step_fn(self, reference_params: PyTree) -> StepFn:
        if self.config.train.method == "ntp":
            return NextTokenTrainer(self.config, self.policy.model, Passages(self.task)).run_step
        return super().build_step_fn(reference_params)

    def read_evaluated_problems(self) -> list[str]:
        """Returns the first field of each evaluated document: its problem, in a corpus of problems and solutions."""
        corpus = self._eval_corpus if self._eval_sources else self._corpus
        documents = itertools.compress(corpus.read_documents(), self.eval_task.positions.is_evaluated)
        return [first_field for first_field, *_ in documents]

    def _list_demonstration_texts(self) -> list[str]:
        return [text for d in self.demonstrations for text in (d.context + d.continuation, d.thought)]

    def _check_can_score(self) -> None:
        """Raises before the slow scoring for what would fail after it."""
        max_positions = self.policy.model.architecture.max_positions
        for params in self.check_engines_fit():
            check_prompt_fits(params.max_prompt_tokens, params.max_response_tokens, max_positions)

    def _check_evaluation_positions(self, task: NextTokenTask) -> None:
        check_evaluation_positions(task.positions.heldout, task.positions.statistics, self.config, self._selection_hook)

    def _initialize_state(self) -> TrainState:
        state = super()._initialize_state()
        if not self.config.train.format_steps:
            return state
        return run_warm_up(self.config, self.policy.model, state, WarmUpDataset(self.task, self.demonstrations))

    def _store_inputs(self, directory: RunDirectory, is_new: bool) -> None:
        index = self.task.index
        if is_new or self.scoring_tracker.costs:  # In a resumed run, the stored index was damaged and scored again.
            directory.write_index(index)
        super()._store_inputs(directory, is_new)
        directory.write_result("document", build_document_record(self.task))

    def _identify_inputs(self) -> RunInputs:
        config, run = self.requested_config, self._run
        stored = run.config.read_inputs() if run else RunInputs({}, {}, SPLIT_VERSION, config.task.template)
        fingerprints = {"model.name": self.policy.files.fingerprint}
        revisions = stored.revisions | self.policy.files.revisions
        # A run stores its entropies, so it needs no proxy unless the config names another.
        if run and all(run.config.is_same_model_name(key, name) for key, name in self._proxy_names.items()):
            fingerprints |= {key: stored.fingerprints.get(key, "") for key in _PROXY_KEYS}
        else:
            for key, proxy in self._proxies.items():
                fingerprints[key] = proxy.files.fingerprint
                revisions |= proxy.files.revisions
        fingerprints["data.path"] = self._corpus.fingerprint
        if config.data.weights:
            fingerprints["data.weights"] = files.compute_fingerprint(self._source_bounds)
        if config.task.template:
            fingerprints["task.template"] = files.compute_fingerprint(find_template(config.task))
        if config.train.demonstrations_path:
            fingerprints["train.demonstrations_path"] = files.compute_fingerprint(self.demonstrations)
        is_same_template = fingerprints.get("task.template") == stored.fingerprints.get("task.template")
        template_name = stored.template_name if is_same_template else config.task.template
        return RunInputs(fingerprints, revisions, stored.split_version, template_name)

    @property
    def _proxy_names(self) -> dict[str, str]:
        config = self.requested_config
        name = config.proxy.name or config.model.name
        return dict(zip(_PROXY_KEYS, (name, config.proxy.heldout_name or name), strict=True))

    @functools.cached_property
    def _proxies(self) -> dict[str, Policy]:
        config = self.requested_config
        by_name = {config.model.name: self.policy}
        for key, name in self._proxy_names.items():
            if name not in by_name:
                by_name[name] = Policy(config, open_model_files(config, key, name, self._run), is_trained=False)
        return {key: by_name[name] for key, name in self._proxy_names.items()}

    def _build_index(self, corpus: Corpus, scorer: Policy | None) -> Index:
        proxy = scorer.as_proxy(self.config.proxy.window) if scorer else None
        with self.scoring_tracker:
            return build_index(corpus, self.policy.files.tokenizer, proxy)

    def _log_corpus(self, index: Index, positions: Positions) -> None:
        for source in self._sources:
            logger.info(source.format_summary())
        counts = {f"positions ({reason})": count for reason, count in positions.statistics.excluded_counts.items()}
        counts["empty records"] = sum(source.counts["empty"] for source in self._sources)
        excluded = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        logger.info(
            f"Corpus: {len(index.starts) - 1:,} documents, {index.size:,} tokens. {len(positions.training):,} "
            f"positions to train on; {len(positions.heldout):,} to evaluate, from {positions.is_heldout.sum():,} "
            f"held-out documents.\nLeft out: {excluded}."
        )
        if altered_count := positions.statistics.altered_document_count:
            logger.info(
                f"The tokenizer alters {altered_count:,} documents; predictions are graded against its version."
            )
