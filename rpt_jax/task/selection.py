"""Selects the positions of the index that are trained on and evaluated, by scanning it one shard at a time."""

import collections
import heapq
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from rpt_jax.batch import Stream
from rpt_jax.config.options import Config
from rpt_jax.corpus.split import Split
from rpt_jax.errors import UserError
from rpt_jax.grading.verifier import can_be_boxed
from rpt_jax.hooks import Hook
from rpt_jax.index.index import Index
from rpt_jax.index.shards import Shard
from rpt_jax.task.contamination import find_contaminated
from rpt_jax.tokenizer.tokenizer import Tokenizer

# Nested: each split holds the positions whose entropy exceeds its threshold.
SPLITS = {"easy": 0.5, "medium": 1.0, "hard": 1.5}
CONTAMINATED = "held out, but their text is trained on"
# The contamination check takes memory for each position, so of more held-out positions it gets a uniform sample.
_MAX_CHECKED_POSITIONS, _MIN_SAMPLE_SIZE = 2**19, 2**14
_HARDEST_COUNT, _SCAN_TOKENS = 5, 2**19


@dataclass
class SelectionStatistics:
    """`usable_count`, `counts_above` and `hardest` describe the training documents."""

    excluded_counts: collections.Counter[str] = field(default_factory=collections.Counter)  # By the first reason.
    usable_count: int = 0
    counts_above: collections.Counter[float] = field(default_factory=collections.Counter)  # By entropy threshold.
    hardest: list[tuple[float, int]] = field(default_factory=list)  # Entropies and offsets.
    altered_document_count: int = 0

    def add_usable(self, offsets: np.ndarray, entropy: np.ndarray, thresholds: Iterable[float]) -> None:
        self.usable_count += len(offsets)
        self.counts_above.update({threshold: np.count_nonzero(entropy > threshold) for threshold in thresholds})
        candidates = np.flatnonzero(entropy > (self.hardest[-1][0] if len(self.hardest) == _HARDEST_COUNT else -1))
        top = candidates[np.argsort(entropy[candidates])[-_HARDEST_COUNT:]]
        pairs = zip(entropy[top].tolist(), offsets[top].tolist(), strict=True)
        self.hardest = heapq.nlargest(_HARDEST_COUNT, [*self.hardest, *pairs])


class Selection(NamedTuple):
    """Sorted offsets into an index."""

    training: Int[np.ndarray, "position"]  # In a memory-mapped file.
    heldout: Int[np.ndarray, "position"]
    statistics: SelectionStatistics


class _UsablePositions(NamedTuple):
    offsets: np.ndarray
    entropy: np.ndarray
    is_heldout: np.ndarray


def select_positions(
    index: Index,
    split: Split,
    tokenizer: Tokenizer,
    config: Config,
    other_training_texts: Iterable[str] = (),
    hook: Hook | None = None,
    source_bounds: Sequence[int] = (),
) -> Selection:
    """`other_training_texts` are what the run trains on beside the corpus. `hook` is that of `task.selection`."""
    task = config.task
    threshold, tie_count = task.entropy_threshold, 0
    if task.top_fraction:

        def iterate_entropies() -> Iterator[np.ndarray]:
            parts = _scan_index(index, split, tokenizer, config, SelectionStatistics(), hook)
            return (part.entropy[~part.is_heldout] for part in parts)

        threshold, tie_count = _find_top_threshold(iterate_entropies, task.top_fraction)

    statistics, heldout_parts = SelectionStatistics(), []
    with tempfile.TemporaryFile() as file:
        for offsets, entropy, is_heldout in _scan_index(index, split, tokenizer, config, statistics, hook):
            heldout_parts.append(offsets[is_heldout & _is_hard_enough(entropy, hook)])
            offsets, entropy = offsets[~is_heldout], entropy[~is_heldout]
            statistics.add_usable(offsets, entropy, {*SPLITS.values(), task.entropy_threshold})
            is_selected = (entropy > threshold) | (not task.uses_threshold)
            is_selected[tied_indices := np.flatnonzero(entropy == threshold)[:tie_count]] = True
            tie_count -= len(tied_indices)
            file.write(offsets[is_selected].tobytes())
        if not file.tell():
            raise UserError(_explain_empty_selection(statistics, config, hook))
        file.flush()
        training = np.asarray(np.memmap(file, np.int64, "r"))

    offsets = np.concatenate(heldout_parts)
    source_starts = index.starts[list(source_bounds) if split.version > 1 else []]
    if split.version > 1 and len(offsets) > _MAX_CHECKED_POSITIONS:
        sample_size = min(max(_MIN_SAMPLE_SIZE, 16 * config.eval.positions), len(offsets))
        offsets = sample_by_source(offsets, sample_size, source_starts, [split.seed, Stream.POSITION])
    offsets = offsets[split.is_evaluated[index.locate_offsets(offsets)[0]]]
    if split.version > 1:
        is_contaminated = find_contaminated(offsets, index, split.is_evaluated, other_training_texts, tokenizer)
        statistics.excluded_counts[CONTAMINATED] = int(is_contaminated.sum())
        offsets = offsets[~is_contaminated]
    offsets = sample_by_source(offsets, config.eval.positions, source_starts, [split.seed, Stream.EVAL])
    return Selection(training, offsets, statistics)


def sample_evaluation_positions(
    index: Index, split: Split, tokenizer: Tokenizer, config: Config, hook: Hook | None, source_bounds: Sequence[int]
) -> Selection:
    """For `eval.path`, whose documents are all held out. The sample does not depend on what a run trains on."""
    statistics = SelectionStatistics()
    parts = _scan_index(index, split, tokenizer, config, statistics, hook)
    offsets = np.concatenate([part.offsets[_is_hard_enough(part.entropy, hook)] for part in parts])
    source_starts = index.starts[list(source_bounds)]
    sample = sample_by_source(offsets, config.eval.positions, source_starts, [split.seed, Stream.EVAL])
    return Selection(offsets[:0], sample, statistics)


def _is_hard_enough(entropy: np.ndarray, hook: Hook | None) -> np.ndarray:
    return (entropy > SPLITS["easy"]) | bool(hook)


def sample_by_source(offsets: np.ndarray, count: int, source_starts: np.ndarray, seed: list[int]) -> np.ndarray:
    """Returns a sorted sample for which the sources take turns, so that each has an equal part unless it runs out."""
    shuffled = np.random.default_rng(seed).permutation(offsets)
    sources = np.searchsorted(source_starts, shuffled, side="right")
    turns = np.zeros(len(shuffled), int)
    for source in np.unique(sources):
        turns[sources == source] = np.arange(np.count_nonzero(sources == source))
    return np.sort(shuffled[np.argsort(turns, kind="stable")[:count]])


def check_evaluation_positions(
    offsets: np.ndarray, statistics: SelectionStatistics, config: Config, hook: Hook | None = None
) -> None:
    if config.eval.positions and not len(offsets):
        cause = (
            f"{hook.label} selects no held-out position"
            if hook
            else f"No held-out position has entropy above {SPLITS['easy']}"
        )
        if statistics.excluded_counts[CONTAMINATED]:
            cause = "The text around every held-out position also occurs in the training documents"
        remedy = "Set eval.path to other text" if config.eval.path else "Raise data.heldout_documents"
        raise UserError(f"{cause}. {remedy}, or set eval.positions=0.")


def _scan_index(
    index: Index, split: Split, tokenizer: Tokenizer, config: Config, statistics: SelectionStatistics, hook: Hook | None
) -> Iterator[_UsablePositions]:
    """Yields the positions that may be targets, and counts the others in `statistics`."""
    is_boxable = np.ones(tokenizer.vocab_size, bool)
    if config.task.protocol == "boxed" or split.version == 1:
        is_boxable = np.array([can_be_boxed(tokenizer.token_bytes(token)) for token in range(tokenizer.vocab_size)])
    for first_document, shard in index.iterate_shards():
        statistics.altered_document_count += int(shard.altered.sum())
        is_allowed = _call_selection_hook(hook, shard, tokenizer) if hook else np.broadcast_to(True, len(shard.tokens))
        for start in range(0, len(shard.tokens), _SCAN_TOKENS):
            span = slice(start, start + _SCAN_TOKENS)
            tokens, entropy = shard.tokens[span], shard.entropy[span]
            lengths = np.diff(shard.starts.clip(start, start + len(tokens)))
            positions = np.arange(start, start + len(tokens)) - np.repeat(shard.starts[:-1], lengths)
            exclusions = {
                "too early in the document": positions < config.task.min_context,
                "inside a character": tokenizer.starts_inside_character[tokens],
                "cannot be boxed": ~is_boxable[tokens],
                "no boundary shared with the proxy": np.isnan(entropy) & config.task.needs_entropies,
                "not selected by task.selection": ~is_allowed[span],
            }
            is_usable = np.ones(len(tokens), bool)
            for reason, is_excluded in exclusions.items():
                statistics.excluded_counts[reason] += int(np.count_nonzero(is_usable & is_excluded))
                is_usable &= ~is_excluded
            is_heldout = np.repeat(split.is_heldout[first_document : first_document + len(lengths)], lengths)
            offsets = index.starts[first_document] + start + np.flatnonzero(is_usable)
            yield _UsablePositions(offsets, entropy[is_usable], is_heldout[is_usable])


def _call_selection_hook(hook: Hook, shard: Shard, tokenizer: Tokenizer) -> np.ndarray:
    """Returns whether the hook allows each token of `shard` as a target."""
    is_allowed = np.zeros(len(shard.tokens), bool)
    for start, end in itertools.pairwise(shard.starts.tolist()):
        tokens = list(map(tokenizer.token_bytes, shard.tokens[start:end].tolist()))
        name = f"a document of {len(tokens)} tokens"
        mask = hook.check_array(hook(tokens, np.array(shard.entropy[start:end])), (len(tokens),), name)
        if not np.isin(mask, (0, 1)).all():
            raise UserError(f"{hook.label} returned numbers other than 0 and 1 for {name}, but must return booleans.")
        is_allowed[start:end] = mask
    return is_allowed


def _find_top_threshold(iterate_entropies: Callable[[], Iterable[np.ndarray]], fraction: float) -> tuple[float, int]:
    """Returns the lowest entropy in the top `fraction`, and how many positions with that value are in it.

    Positive floats sort as their bits do, so a radix select finds it exactly, with one pass for each 16 bits.
    """
    prefix_bits = remaining_count = 0
    for shift in (16, 0):
        counts = np.zeros(2**16, int)
        for entropy in iterate_entropies():
            bits = np.abs(entropy).view(np.int32) >> shift
            counts += np.bincount(bits[bits >> 16 == prefix_bits] & 0xFFFF, minlength=2**16)
        remaining_count = remaining_count or math.ceil(fraction * counts.sum())
        digit = 0xFFFF - int(np.cumsum(counts[::-1]).searchsorted(remaining_count))
        prefix_bits = prefix_bits << 16 | digit
        remaining_count -= int(counts[digit + 1 :].sum())
    return float(np.uint32(prefix_bits).view(np.float32)), remaining_count


def _explain_empty_selection(statistics: SelectionStatistics, config: Config, hook: Hook | None) -> str:
    task = config.task
    if hook:
        return f"{hook.label} selects no training position after task.min_context={task.min_context} tokens."
    if not statistics.usable_count:
        return f"No training document has a usable position after task.min_context={task.min_context} tokens."
    return (
        f"task.entropy_threshold={task.entropy_threshold} keeps no position: the highest entropy is "
        f"{statistics.hardest[0][0]:.3f}. Lower it; the scores are cached."
    )
