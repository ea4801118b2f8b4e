"""Weighted next-token targets, and their packing into microbatches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import ArrayLike

from rpt_jax.algorithms.loss import NOT_STALE, LossInputs
from rpt_jax.batch import Prompt, Rollout, RolloutGroup, Tokens, TokenSequence
from rpt_jax.distributed.sharding import get_shard_count
from rpt_jax.forest import Forest, TargetIndices, pack_rows, split_microbatches, stack_rows
from rpt_jax.model.head import Targets
from rpt_jax.model.inference import build_targets
from rpt_jax.model.transformer import Transformer
from rpt_jax.tracker import get_tracker


@dataclass(frozen=True, eq=False)
class Example:
    """Terms of the loss: `target_ids[i]` as the token after `input_ids[: logit_positions[i] + 1]`."""

    group_id: int  # Examples of one group share a prefix, so they are packed into one row if they fit.
    input_ids: Tokens
    logit_positions: Tokens
    target_ids: Tokens
    loss_inputs: LossInputs
    temperature: float = 1.0
    sampler_logprobs: np.ndarray | None = None  # If the policy sampled the targets, of those that are not stale.
    metric_name: str = ""  # If set, the targets' mean negative log-likelihood is logged under this name.
    route_hashes: np.ndarray | None = None  # The sampler's, for the last targets.

    @classmethod
    def from_sequence(
        cls, group_id: int, sequence: TokenSequence, loss_inputs: LossInputs, temperature: float = 1.0
    ) -> Self:
        """Returns the example whose targets are the sampled tokens of `sequence`."""
        targets = sequence.get_input_ids(), sequence.get_logit_positions(), sequence.sampled_ids
        logprobs = sequence.logprobs[sequence.response_mask]
        if sequence.stale_count:
            is_stale = np.arange(len(logprobs)) < sequence.stale_count
            loss_inputs = loss_inputs._replace(stale_logprobs=np.where(is_stale, logprobs, NOT_STALE))
        return cls(
            group_id,
            *targets,
            loss_inputs,
            temperature,
            logprobs[sequence.stale_count :],
            route_hashes=sequence.route_hashes,
        )

    def replace_loss_inputs(self, **values: np.ndarray) -> Self:
        return replace(self, loss_inputs=self.loss_inputs._replace(**values))


class Microbatch(NamedTuple):
    """Arrays with one row per device."""

    forest: Forest
    targets: Targets
    loss_inputs: LossInputs


def build_supervised_examples(rollouts: Sequence[Rollout]) -> list[Example]:
    """Returns the mean next-token loss on the responses of `rollouts`."""
    loss_inputs = LossInputs(nll_weights=1 / sum(rollout.sampled_token_count for rollout in rollouts))
    return [
        replace(Example.from_sequence(index, sequence, loss_inputs), sampler_logprobs=None)
        for index, rollout in enumerate(rollouts)
        for sequence in rollout.sequences
        if sequence.response_mask.any()
    ]


def build_answer_examples(groups: Sequence[RolloutGroup]) -> list[Example]:
    """Returns the groups' `answer_terms`, as a mean over the rollouts."""
    rollout_count = sum(len(group.rollouts) for group in groups)
    return [
        Example(
            group_index,
            np.concatenate([term.input_ids, term.target_ids[:-1]]),
            len(term.input_ids) - 1 + np.arange(len(term.target_ids)),
            term.target_ids,
            LossInputs(nll_weights=term.weight / rollout_count),
            term.temperature,
        )
        for group_index, group in enumerate(groups)
        for term in group.answer_terms
    ]


def build_text_examples(passages: Sequence[Tokens], weight: float = 1.0) -> list[Example]:
    """Returns `weight` times the mean next-token loss on all but the first token of each of `passages`."""
    loss_inputs = LossInputs(nll_weights=weight / sum(len(ids) - 1 for ids in passages))
    return [
        Example(index, ids[:-1], np.arange(len(ids) - 1), ids[1:], loss_inputs) for index, ids in enumerate(passages)
    ]


def build_context_examples(prompts: Sequence[Prompt], spans: Sequence[tuple[int, int]], weight: float) -> list[Example]:
    """Returns `weight` times the mean next-token loss in each prompt's span. Each shares its group's forward pass."""
    loss_inputs = LossInputs(nll_weights=weight / max(sum(end - start - 1 for start, end in spans), 1))
    return [
        Example(
            index,
            prompt.ids[: end - 1],
            np.arange(start, end - 1),
            prompt.ids[start + 1 : end],
            loss_inputs,
            metric_name="next_token_loss",
        )
        for index, (prompt, (start, end)) in enumerate(zip(prompts, spans, strict=True))
        if end - start > 1
    ]


def pack_examples(model: Transformer, examples: Sequence[Example]) -> Iterator[tuple[Microbatch, TargetIndices]]:
    """Yields microbatches, longest first, each with the indices that map its outputs back to `examples`."""
    block_sizes = model.block_sizes
    device_count = get_shard_count(model.mesh, "row")
    logit_positions = [example.logit_positions for example in examples]
    target_ids = [example.target_ids for example in examples]
    temperatures = [example.temperature for example in examples]
    fields = list(map(_fill_missing_values, zip(*(example.loss_inputs for example in examples), strict=True)))

    input_ids = [example.input_ids for example in examples]
    group_ids = [example.group_id for example in examples]
    all_rows = pack_rows(input_ids, block_sizes.microbatch, block_sizes.row_multiple, device_count, group_ids)
    for rows in split_microbatches(all_rows, device_count):
        forest = stack_rows(rows, block_sizes.row_multiple)
        get_tracker().add_padding(sum(row.size for row in rows), np.size(forest.tokens))
        indices = TargetIndices(rows, logit_positions, forest)
        loss_inputs = LossInputs._make(values and indices.scatter(values, np.float32) for values in fields)
        yield Microbatch(forest, build_targets(indices, target_ids, temperatures), loss_inputs), indices


def _fill_missing_values(values: Sequence[ArrayLike | None]) -> list[ArrayLike] | None:
    """Returns None for a field of `LossInputs` that no example has."""
    if all(value is None for value in values):
        return None
    return [0.0 if value is None else value for value in values]
