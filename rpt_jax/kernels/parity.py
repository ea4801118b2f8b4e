"""Compares a backend's kernels with the reference implementation, on random inputs with a model's head shape."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpt_jax.distributed.hardware import BlockSizes
from rpt_jax.forest import Row, pack_rows, stack_rows
from rpt_jax.kernels import reference
from rpt_jax.kernels.backends import Backend

# The maximum relative error that rounding can cause. A wrong attention mask gives a much larger one.
TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-2}
_PAGE_COUNT = 37
_TEST_WINDOW = 5


def measure_kernel_errors(
    backend: Backend,
    head_shape: tuple[int, int, int],
    group_size: int,
    block_sizes: BlockSizes,
    dtype: str,
    has_window: bool = False,
) -> dict[str, float]:
    """Returns the relative error of each output and gradient of `backend`, by name.

    `head_shape` is (KV head count, query heads per KV head, head_dim).
    """
    kv_head_count, query_head_count, head_dim = head_shape
    rng = np.random.default_rng(0)

    def sample_normal(*leading_shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal((*leading_shape, head_dim), np.float32), dtype)

    def compare_backends(compute_results: Callable[..., dict[str, jax.Array]], *inputs: Any) -> dict[str, float]:
        actual = jax.jit(functools.partial(compute_results, backend))(*inputs)
        expected = jax.jit(functools.partial(compute_results, reference))(*inputs)
        return {name: compute_relative_error(actual[name], expected[name]) for name in expected}

    row = _build_test_row(rng, block_sizes.attention)
    forest = jax.tree.map(lambda rows: rows[0], stack_rows([row], block_sizes.row_multiple))
    row_length = len(forest.ends)
    token_mask = (np.arange(row_length) < row.size)[:, None, None, None]
    q, d_output = (sample_normal(row_length, kv_head_count, query_head_count) for _ in range(2))
    k, v = (sample_normal(row_length, kv_head_count) for _ in range(2))

    def compute_forest_results(
        name: str, window: int, backend: Backend, q: Any, k: Any, v: Any, forest: Any, d_output: Any
    ) -> dict[str, jax.Array]:
        attend = functools.partial(backend.forest_attention, forest=forest, block_sizes=block_sizes, window=window)
        output, vjp_fn = jax.vjp(lambda *qkv: jnp.where(token_mask, attend(*qkv), 0), q, k, v)
        d_q, d_k, d_v = vjp_fn(d_output)
        return {
            f"{name} output": output,
            f"{name} query gradient": d_q,
            f"{name} key gradient": d_k,
            f"{name} value gradient": d_v,
        }

    errors: dict[str, float] = {}
    # The window is so short that one key more or less changes the result beyond any tolerance.
    for name, window in [("forest", 0), ("window", _TEST_WINDOW)][: 1 + has_window]:
        errors |= compare_backends(functools.partial(compute_forest_results, name, window), q, k, v, forest, d_output)

    page_size = block_sizes.page_size
    lengths = np.array([4 * page_size, 0, 2 * page_size + 1, 2 * page_size, page_size - 1, 2, 1, 0], np.int32)
    key_pages, value_pages = (sample_normal(_PAGE_COUNT, kv_head_count, page_size) for _ in range(2))
    page_table = rng.integers(_PAGE_COUNT, size=(len(lengths), 4), dtype=np.int32)

    def compute_paged_results(name: str, backend: Backend, *inputs: Any) -> dict[str, jax.Array]:
        output, logsumexp = backend.paged_attention(*inputs, block_sizes)  # type: ignore[call-arg]
        return {f"{name} output": output[lengths > 0], f"{name} denominator": jnp.exp(logsumexp[lengths > 0])}

    for name, rollout_count in (("paged response", 1), ("paged prompt", group_size)):
        q = sample_normal(len(lengths), kv_head_count, rollout_count * query_head_count)
        compute_results = functools.partial(compute_paged_results, name)
        errors |= compare_backends(compute_results, q, key_pages, value_pages, page_table, lengths)
    return errors


def _build_test_row(rng: np.random.Generator, block_size: int) -> Row:
    """Returns a row with a multi-level tree across blocks, a one-token tree, and more paths than a packed buffer."""
    unit = block_size // 8
    prefix = rng.integers(100, size=7 * unit + 1)
    sequences = [
        np.r_[prefix[: depth * unit + 1], 100 + suffix_length, prefix[:suffix_length]]
        for depth in (1, 4, 7)
        for suffix_length in (0, 3, unit)
    ]
    sequences.append(np.array([200]))
    sequences += [np.array([201, token_id]) for token_id in range(33)]
    [row] = pack_rows([sequence.astype(np.int32) for sequence in sequences], 2**20)
    return row


def compute_relative_error(actual: jax.Array, expected: jax.Array) -> float:
    """Returns the L2 norm of `actual - expected` divided by that of `expected`, in float64."""
    expected_float64 = np.asarray(expected, np.float64)
    return float(np.linalg.norm(np.asarray(actual, np.float64) - expected_float64) / np.linalg.norm(expected_float64))
