"""Runs prefill and decoding on the devices of a replica group, and owns their KV cache."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from rpt_jax.distributed import signals
from rpt_jax.distributed.sharding import PyTree, get_shard_count, shard_rows
from rpt_jax.forest import Row, pack_rows, stack_rows
from rpt_jax.model import flops, layout
from rpt_jax.model.transformer import Transformer
from rpt_jax.rollout import cache
from rpt_jax.rollout.capacity import Capacity
from rpt_jax.rollout.decode import DecodeInputs, decode_chunk
from rpt_jax.rollout.scheduler import Prefill
from rpt_jax.tracker import get_tracker

PAGES_PER_STORE = 256


class DeviceExecutor:
    """After a signal, its methods raise `StopRequested` on all hosts of the replica group."""

    def __init__(
        self,
        model: Transformer,
        params: PyTree,
        capacity: Capacity,
        end_ids: frozenset[int],
        seed: int,
        temperature: float,
    ) -> None:
        self.replica_count = get_shard_count(model.mesh, "row")
        self.capacity = capacity
        self.end_ids = end_ids
        self._model = model
        self._params = params
        self._decode_params = layout.add_unstacked_matrices(params, model.block_sizes.unstack_threshold)
        self._sampling_arguments = np.int32(seed), temperature, tuple(sorted(end_ids))
        self._kv_cache = cache.allocate_cache(model, capacity.pages)

    def prefill(self, prefills: list[list[Prefill]]) -> None:
        model, block_sizes, tracker = self._model, self._model.block_sizes, get_tracker()
        rows_by_replica = [
            pack_rows([item.ids for item in items], block_sizes.microbatch, block_sizes.row_multiple)
            for items in prefills
        ]
        for rows in itertools.zip_longest(*rows_by_replica, fillvalue=Row()):
            signals.raise_if_signalled(model.mesh)
            forest = stack_rows(rows, block_sizes.row_multiple)
            tracker.add_padding(sum(row.size for row in rows), np.size(forest.tokens))
            tracker.add_hardware_cost(flops.compute_forest_hardware_cost(model, forest))
            jax.block_until_ready(self._kv_cache)  # Otherwise every microbatch would be queued before a signal is seen.
            prompt_kv = cache.prefill(model, self._params, shard_rows(forest, model.mesh))
            for page_map in zip(*_map_pages(rows, prefills, block_sizes.page_size), strict=True):
                page_map = shard_rows(page_map, model.mesh)
                self._kv_cache = cache.store_prompts(model, self._kv_cache, prompt_kv, *page_map)
        jax.block_until_ready(self._kv_cache)

    def decode(self, inputs: DecodeInputs) -> Sequence[jax.Array]:
        model = self._model
        signals.raise_if_signalled(model.mesh)
        outputs, self._kv_cache = decode_chunk(
            model, self._decode_params, self._kv_cache, shard_rows(inputs, model.mesh), *self._sampling_arguments
        )
        return outputs


def _map_pages(rows: Sequence[Row], prefills: list[list[Prefill]], page_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each call of `store_prompts`, each row's pages and the packed indices of the tokens for them."""
    row_items = [[items[index] for index in row.paths] for row, items in zip(rows, prefills, strict=True)]
    call_count = -(-max(sum(len(item.pages) for item in items) for items in row_items) // PAGES_PER_STORE)
    pages = np.full((len(rows), call_count * PAGES_PER_STORE), cache.SCRATCH_PAGE, np.int32)
    packed_indices = np.zeros((len(rows), pages.shape[1] * page_size), np.int32)
    for row_index, row in enumerate(rows):
        page_count = 0
        for item, path in zip(row_items[row_index], row.paths.values(), strict=True):
            pages[row_index, page_count : page_count + len(item.pages)] = item.pages
            packed_indices[row_index, page_count * page_size :][: len(path) - item.start] = path[item.start :]
            page_count += len(item.pages)
    shape = len(rows), call_count, PAGES_PER_STORE
    return pages.reshape(shape).swapaxes(0, 1), packed_indices.reshape(*shape, page_size).swapaxes(0, 1)
