"""Forward passes over whole documents, in overlapping windows: the proxy's entropies, and the held-out loss."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rpt_jax.batch import Tokens
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.flops import compute_forward_flops
from rpt_jax.model.inference import compute_token_logprobs, predict_next_tokens
from rpt_jax.model.transformer import Transformer
from rpt_jax.tracker import ComputeCost

# Windows are copied and packed in batches, which bounds the memory that one long document takes.
_BATCH_TOKENS, _BATCH_MICROBATCHES = 2**22, 64


class _Window(NamedTuple):
    """Reads a document from token `start`, and scores tokens `first_target` to `end - 1`."""

    document: int
    start: int
    first_target: int
    end: int


def score_documents(
    model: Transformer,
    params: PyTree,
    documents: list[Tokens],
    bos: list[int],
    window_size: int,
    report_progress: Callable[[float], object] = lambda fraction: None,
) -> list[np.ndarray]:
    """Returns the entropy of the model's prediction of each token, and NaN at a first token that no BOS precedes."""
    entropies = [np.full(len(ids), np.nan, np.float32) for ids in documents]
    target_count = sum(max(len(ids) - 1 + len(bos), 0) for ids in documents)
    for windows, inputs, logit_positions in _iterate_batches(model, documents, bos, window_size):
        for predictions in predict_next_tokens(model, params, inputs, logit_positions):
            window = windows[predictions.sequence_index]
            entropies[window.document][window.first_target : window.end] = predictions.entropy
            report_progress(len(predictions.entropy) / target_count)
    return entropies


def sum_token_losses(
    model: Transformer, params: PyTree, documents: list[Tokens], bos: list[int], window_size: int
) -> tuple[float, int]:
    """Returns the sum and the number of the negative log-likelihoods of the tokens that `score_documents` scores."""
    total, token_count = 0.0, 0
    for windows, inputs, logit_positions in _iterate_batches(model, documents, bos, window_size):
        target_ids = [documents[w.document][w.first_target : w.end] for w in windows]
        for logprobs in compute_token_logprobs(model, params, inputs, logit_positions, target_ids, [1.0] * len(inputs)):
            total -= float(logprobs.sum(dtype=np.float64))
            token_count += len(logprobs)
    return total, token_count


def _iterate_batches(
    model: Transformer, documents: list[Tokens], bos: list[int], window_size: int
) -> Iterator[tuple[list[_Window], list[Tokens], list[Tokens]]]:
    """Yields batches of windows, with each window's input IDs and logit positions."""
    max_tokens = max(_BATCH_TOKENS, _BATCH_MICROBATCHES * model.mesh.size * model.block_sizes.microbatch)
    for windows in _batch_windows(_iterate_windows(documents, len(bos), window_size), max_tokens):
        inputs = [np.append(np.array(bos, np.int32), documents[w.document][w.start : w.end - 1]) for w in windows]
        logit_positions = [np.arange(w.first_target, w.end, dtype=np.int32) - w.start + len(bos) - 1 for w in windows]
        yield windows, inputs, logit_positions


def compute_scoring_cost(arch: Architecture, lengths: np.ndarray, window_size: int) -> ComputeCost:
    """Returns the model cost for documents of these `lengths`: each token once, attending to at most a window."""
    token_count = float(lengths.sum())
    max_keys = np.minimum(lengths, window_size)
    key_count = float(np.sum(max_keys * (lengths - (max_keys - 1) / 2)))
    return ComputeCost(token_count, compute_forward_flops(arch, token_count, key_count, token_count))


def _iterate_windows(documents: list[Tokens], bos_length: int, window_size: int) -> Iterator[_Window]:
    for index, ids in enumerate(documents):
        first_target = 1 - bos_length
        for start in itertools.count(0, window_size - window_size // 4):
            if first_target >= len(ids):
                break
            end = min(len(ids), start + window_size + 1 - bos_length)
            yield _Window(index, start, first_target, end)
            first_target = end


def _batch_windows(windows: Iterable[_Window], max_tokens: int) -> Iterator[list[_Window]]:
    """Yields consecutive `windows`, ending each batch once it holds `max_tokens` tokens."""
    batch: list[_Window] = []
    token_count = 0
    for window in windows:
        batch.append(window)
        token_count += window.end - window.start
        if token_count >= max_tokens:
            yield batch
            batch, token_count = [], 0
    if batch:
        yield batch
