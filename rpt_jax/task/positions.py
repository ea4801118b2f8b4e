"""The selected positions of a corpus, and which of them each step samples."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int

from rpt_jax.batch import Stream
from rpt_jax.config.options import Config
from rpt_jax.corpus.order import DataOrder
from rpt_jax.corpus.split import Split
from rpt_jax.errors import UserError
from rpt_jax.index.index import Index
from rpt_jax.task.interface import get_batch_key
from rpt_jax.task.priorities import CANDIDATE_FACTOR
from rpt_jax.task.selection import Selection

# A step of the curriculum takes its positions from this many times as many candidates.
_CURRICULUM_FACTOR = 3
# Positions that are sampled together must be in one block of the data order, which keeps chunks of this size whole.
_CHUNK_SIZE = 1024

Offsets = Int[np.ndarray, "position"]
ProbabilityFn = Callable[[Offsets], np.ndarray]


class Positions:
    """`training` and `heldout` are offsets into the index. Source `s` starts at document `source_bounds[s]`."""

    def __init__(
        self, index: Index, selection: Selection, split: Split, source_bounds: Sequence[int], config: Config
    ) -> None:
        self.training, self.heldout, self.statistics = selection
        self.is_heldout = split.is_heldout
        self.is_evaluated = split.is_evaluated
        self.source_bounds = source_bounds
        self._index = index
        self._config = config
        bounds = self.training.searchsorted(index.starts[list(source_bounds)])
        if config.data.weights and not np.diff(bounds).all():
            raise UserError(
                f"Source {np.diff(bounds).argmin() + 1} of data.path has no position to train on, so data.weights "
                "cannot be met. Lower data.heldout_documents or task.entropy_threshold, or remove the source."
            )
        if config.task.selection == "one_per_document":
            self._document_bounds = np.unique(self.training.searchsorted(index.starts))
            bounds = self._document_bounds.searchsorted(bounds)
        grouping = (_CHUNK_SIZE, self._group_by_document) if config.train.positions_per_document > 1 else (1, None)
        self._order = DataOrder(bounds.tolist(), config.data.weights, config.seed, *grouping)

    def sample_offsets(
        self, step: int, retry_index: int = 0, compute_probabilities: ProbabilityFn | None = None
    ) -> Offsets:
        """Returns the training offsets of `step`, which counts from 1, or of one of its extra batches.

        If given, `compute_probabilities` weights a set of candidates.
        """
        train = self._config.train
        count = train.positions_per_step
        key = get_batch_key(train, step, retry_index)
        if compute_probabilities:
            return self._sample_weighted(*key, count, compute_probabilities)
        if train.curriculum == "off":
            return self.sample_uniformly(*key, count)
        candidates = self.sample_uniformly(*key, _CURRICULUM_FACTOR * count)
        easiest_first = candidates[np.argsort(self._index.get_entropies_at(candidates), kind="stable")]
        return easiest_first[int(train.get_progress(step) * (_CURRICULUM_FACTOR - 1) * count) :][:count]

    def sample_uniformly(self, stream: Stream, step: int, count: int) -> Offsets:
        items = self._order.sample_items(stream, step, count)
        if self._config.task.selection != "one_per_document":
            return self.training[items]
        rng = np.random.default_rng([self._config.seed, Stream.POSITION, stream, step])
        return self.training[rng.integers(self._document_bounds[items], self._document_bounds[items + 1])]

    def _sample_weighted(self, stream: Stream, step: int, count: int, compute_probabilities: ProbabilityFn) -> Offsets:
        """Each source keeps the number of positions that `data.weights` gives it."""
        candidates = self.sample_uniformly(stream, step, CANDIDATE_FACTOR * count)
        rng = np.random.default_rng([self._config.seed, Stream.PRIORITY, stream, step])
        source_ends = (
            self._index.starts[list(self.source_bounds[1:])] if self._config.data.weights else [self._index.size]
        )
        sources = np.searchsorted(source_ends, candidates, side="right")
        quotas = np.bincount(sources[rng.integers(CANDIDATE_FACTOR) :: CANDIDATE_FACTOR])
        offsets = []
        for source in np.flatnonzero(quotas):
            source_candidates = candidates[sources == source]
            offsets.append(
                rng.choice(source_candidates, quotas[source], replace=False, p=compute_probabilities(source_candidates))
            )
        return np.concatenate(offsets)

    def get_context_starts(self, positions: np.ndarray) -> np.ndarray:
        """Returns the first token of its document that each training position's context may hold.

        Contexts that each ended their own window would share no prefix. When positions are sampled together, the window
        therefore moves in strides of a quarter of `task.max_context`.
        """
        max_context = self._config.task.max_context
        stride = max(max_context // 4, 1) if self._config.train.positions_per_document > 1 else 1
        return -(-np.maximum(positions - max_context, 0) // stride) * stride

    def _group_by_document(self, items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Reorders `items` into runs of `train.positions_per_document`, each from one document where possible."""
        size = self._config.train.positions_per_document
        documents, positions = self._index.locate_offsets(self.training[items])
        order = np.lexsort((self.get_context_starts(positions), documents))
        items, documents = items[order], documents[order]
        first, end = documents.searchsorted(documents), documents.searchsorted(documents, side="right")
        is_remainder = np.arange(len(items)) - first >= (end - first) // size * size
        runs, tail = np.split(np.r_[items[~is_remainder], items[is_remainder]], [len(items) // size * size])
        return np.r_[rng.permutation(runs.reshape(-1, size)).ravel(), tail]
