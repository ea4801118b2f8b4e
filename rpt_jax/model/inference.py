"""Forward passes over many sequences: the model's argmax predictions, and its log-probabilities of given tokens."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from rpt_jax.batch import Tokens, TokensLike
from rpt_jax.distributed import signals
from rpt_jax.distributed.hardware import jit_with_model
from rpt_jax.distributed.sharding import PyTree, get_shard_count, replicate_tree, shard_rows
from rpt_jax.forest import Forest, TargetIndices, pack_rows, split_microbatches, stack_rows
from rpt_jax.model import flops, head
from rpt_jax.model.attention import compute_forest_forward
from rpt_jax.model.transformer import Transformer
from rpt_jax.tracker import get_tracker


class Predictions(NamedTuple):
    """The argmax token and the entropy at each logit position of one sequence."""

    sequence_index: int
    ids: Tokens
    entropy: np.ndarray


def predict_next_tokens(
    model: Transformer, params: PyTree, sequences: Sequence[Tokens], logit_positions: Sequence[Tokens]
) -> Iterator[Predictions]:
    """Yields the predictions after `sequences[i][logit_positions[i]]` for each `i`, in no particular order."""

    def run_microbatch(forest: Forest, indices: TargetIndices) -> Sequence[jax.Array]:
        return compute_predictions(
            model, params, *shard_rows((forest, indices.packed_indices, indices.counts), model.mesh)
        )

    results = _map_microbatches(model, sequences, logit_positions, run_microbatch)
    return (Predictions(index, *arrays) for index, arrays in results)


def compute_token_logprobs(
    model: Transformer,
    params: PyTree,
    sequences: Sequence[Tokens],
    logit_positions: Sequence[Tokens],
    target_ids: Sequence[Tokens],
    temperatures: Sequence[ArrayLike],
) -> list[np.ndarray]:
    """Returns, for each `i`, the log-probabilities of `target_ids[i]` after `sequences[i][logit_positions[i]]`."""
    return [
        logprobs for logprobs, _ in _score_targets(model, params, sequences, logit_positions, target_ids, temperatures)
    ]


def compute_continuation_logprobs(
    model: Transformer,
    params: PyTree,
    contexts: Sequence[TokensLike],
    continuations: Sequence[TokensLike],
    temperature: float | Sequence[float] = 1.0,
) -> np.ndarray:
    """Returns the log-probability of each whole continuation after its context. Equal contexts are computed once."""
    results = _score_continuations(model, params, contexts, continuations, temperature)
    return np.array([logprobs.sum() for logprobs, _ in results], float)


def predict_answers(
    model: Transformer, params: PyTree, token_count: int, contexts: Sequence[Tokens], true_ids: Sequence[Tokens]
) -> tuple[Int[np.ndarray, "context token"], Float[np.ndarray, "context"]]:
    """Returns the `token_count` argmax tokens after each context, and the log-probability of its non-empty `true_ids`.

    It has no KV cache, so each further token takes another pass.
    """
    results = _score_continuations(model, params, contexts, true_ids, 1.0)
    answers = np.array([argmax_ids[:1] for _, argmax_ids in results], np.int32)
    for _ in range(token_count - 1):
        inputs = [np.append(context, ids) for context, ids in zip(contexts, answers, strict=True)]
        predictions = predict_next_tokens(model, params, inputs, [np.array([len(ids) - 1]) for ids in inputs])
        answers = np.hstack([answers, [ids for _, ids, _ in sorted(predictions, key=lambda p: p.sequence_index)]])
    return answers, np.array([logprobs.sum() for logprobs, _ in results], float)


def _score_continuations(
    model: Transformer,
    params: PyTree,
    contexts: Sequence[TokensLike],
    continuations: Sequence[TokensLike],
    temperature: float | Sequence[float],
) -> list[list[np.ndarray]]:
    target_ids = [np.asarray(ids, np.int32) for ids in continuations]
    pairs = list(zip(contexts, target_ids, strict=True))
    sequences = [np.concatenate([np.asarray(context, np.int32), ids[:-1]]) for context, ids in pairs]
    logit_positions = [len(context) - 1 + np.arange(len(ids)) for context, ids in pairs]
    temperatures = np.broadcast_to(temperature, len(pairs)).tolist()
    return _score_targets(model, params, sequences, logit_positions, target_ids, temperatures)


def _score_targets(
    model: Transformer,
    params: PyTree,
    sequences: Sequence[Tokens],
    logit_positions: Sequence[Tokens],
    target_ids: Sequence[Tokens],
    temperatures: Sequence[ArrayLike],
) -> list[list[np.ndarray]]:
    """Returns, for each sequence, the log-probabilities of its targets and the argmax tokens at their positions."""

    def run_microbatch(forest: Forest, indices: TargetIndices) -> Sequence[jax.Array]:
        targets = build_targets(indices, target_ids, temperatures)
        return compute_logprobs(model, params, *shard_rows((forest, targets), model.mesh))

    target_count = sum(map(len, logit_positions))
    get_tracker().add_model_cost(flops.compute_model_cost(model.architecture, sequences, target_count))
    results = dict(_map_microbatches(model, sequences, logit_positions, run_microbatch))
    return [results[index] for index in range(len(sequences))]


def build_targets(
    indices: TargetIndices, target_ids: Sequence[Tokens], temperatures: Sequence[ArrayLike]
) -> head.Targets:
    ids = indices.scatter(target_ids, np.int32)
    return head.Targets(indices.packed_indices, ids, indices.scatter(temperatures, np.float32, 1), indices.counts)


def _map_microbatches(
    model: Transformer,
    sequences: Sequence[Tokens],
    logit_positions: Sequence[Tokens],
    run_microbatch: Callable[[Forest, TargetIndices], Sequence[jax.Array]],
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yields each sequence's index, and its part of each `[row, target]` array that `run_microbatch` returns."""
    block_sizes = model.block_sizes
    device_count = get_shard_count(model.mesh, "row")

    def unpack_arrays(indices: TargetIndices, arrays: Sequence[jax.Array]) -> Iterator[tuple[int, list[np.ndarray]]]:
        parts = [indices.gather(np.asarray(array)) for array in arrays]
        return ((index, [part[index] for part in parts]) for index in parts[0])

    previous = None
    all_rows = pack_rows(sequences, block_sizes.microbatch, block_sizes.inference_row_multiple, device_count)
    for rows in split_microbatches(all_rows, device_count):
        signals.raise_if_signalled()
        forest = stack_rows(rows, block_sizes.inference_row_multiple)
        indices = TargetIndices(rows, logit_positions, forest)
        get_tracker().add_hardware_cost(flops.compute_forest_hardware_cost(model, forest, indices.counts))
        current = indices, run_microbatch(forest, indices)  # Dispatched first, to keep the devices busy.
        if previous:
            yield from unpack_arrays(*previous)
        previous = current
    if previous:
        yield from unpack_arrays(*previous)


@jit_with_model()
def compute_predictions(
    model: Transformer, params: PyTree, forest: Forest, packed_indices: jax.Array, counts: jax.Array
) -> PyTree:
    hidden = compute_forest_forward(model, params, forest).hidden
    predictions = head.compute_predictions(model, model.get_head(params), hidden, packed_indices, counts)
    return replicate_tree(predictions, model.mesh)


@jit_with_model()
def compute_logprobs(model: Transformer, params: PyTree, forest: Forest, targets: head.Targets) -> PyTree:
    hidden = compute_forest_forward(model, params, forest).hidden
    return replicate_tree(head.compute_target_logprobs(model, model.get_head(params), hidden, targets), model.mesh)
