"""Reference implementations of the fast paths: padded batches, whole score matrices, whole logits, nothing shared."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_LENGTH_UNIT = 64


def attend_causally(q, k, v, layer, state):
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k) / np.sqrt(q.shape[-1])
    probabilities = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhgqk,bkhd->bqhgd", probabilities, v), state


def pad_sequences(sequences):
    length = -(-max(map(len, sequences)) // _LENGTH_UNIT) * _LENGTH_UNIT
    return np.array([np.pad(np.array(ids, np.int32), (0, length - len(ids))) for ids in sequences])


@functools.partial(jax.jit, static_argnames="model")
def compute_logits(model, params, tokens):
    hidden, *_ = model.compute_forward(
        params, tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), attend_causally, None
    )
    return (hidden @ model.get_head(params).T)[..., : model.vocab_size]


def compute_response_logprobs(model, params, sequences, temperature):
    """Returns, for each `TokenSequence`, the log-probability of each response token given the tokens before it."""
    inputs, logit_positions = [], []
    for sequence in sequences:
        ids, positions = sequence.prompt_ids.tolist(), []
        for index, token in enumerate(sequence.response_ids.tolist()):
            positions.append(len(ids) - 1)
            if index != sequence.dropped_stop_index:
                ids.append(token)
        inputs.append(ids)
        logit_positions.append(positions)
    all_logprobs = jax.nn.log_softmax(compute_logits(model, params, pad_sequences(inputs)) / temperature)
    target_ids = pad_sequences([sequence.response_ids for sequence in sequences])
    return all_logprobs[np.arange(len(sequences))[:, None], pad_sequences(logit_positions), target_ids]


def compute_grpo_loss(params, model, groups, temperature):
    sequences, advantages = [], []
    for group in groups:
        for rollout, reward in zip(group.rollouts, group.rewards, strict=True):
            sequences += rollout.sequences
            advantages += [(reward - np.mean(group.rewards)) / (np.std(group.rewards) or 1)] * len(rollout.sequences)
    mask = pad_sequences([sequence.response_mask for sequence in sequences])
    logprobs = compute_response_logprobs(model, params, sequences, temperature)
    return -jnp.sum(np.array(advantages)[:, None] * mask * logprobs) / mask.sum()


def compute_top_entropy(logits):
    top = np.sort(np.asarray(logits, np.float64))[..., -16:]
    probabilities = np.exp(top) / np.exp(top).sum(-1, keepdims=True)
    return -(probabilities * np.log(probabilities)).sum(-1)


def assert_trees_close(actual, expected, tolerance):
    """The error is relative to each array's largest entry, or to the tree's if that array is all but zero."""
    floor = 1e-2 * max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    assert floor > 0
    jax.tree.map(
        lambda a, e: np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * max(np.abs(e).max(), floor)),
        actual,
        expected,
    )
