"""How many devices, slots and pages sampling uses."""

from dataclasses import dataclass
from typing import Any

from rpt_jax.batch import SamplingParams
from rpt_jax.config.options import RolloutConfig
from rpt_jax.errors import UserError
from rpt_jax.forest import get_padded_length, list_padded_lengths
from rpt_jax.model import layout
from rpt_jax.model.transformer import Transformer

# Of the memory that a replica's parameters leave. The rest is workspace for prefill and the output head.
_KV_CACHE_FRACTION = 0.7
_MIN_SLOT_MULTIPLE = 8


@dataclass(frozen=True)
class Capacity:
    """The sizes that fix the shapes of one replica's arrays."""

    slots: int
    prompts: int  # The maximum in use at once.
    pages: int
    page_size: int
    prompt_pages: int  # The maximum of one prompt.
    response_pages: int
    chunk: int
    group_size: int
    slot_counts: tuple[int, ...]  # The sizes of the decode batch, which shrinks as responses end. Each is a program.

    def count_pages(self, token_count: Any) -> Any:
        """Takes an integer or an array of them."""
        return -(-token_count // self.page_size)

    def get_slot_count(self, running_count: int) -> int:
        return next(count for count in self.slot_counts if count >= running_count)


def get_min_tensor_size(model: Transformer, free_bytes: int) -> int:
    """Returns the fewest devices on which a replica leaves half of the free memory for its KV cache."""
    replica_bytes = layout.get_replica_bytes(model.architecture, model.dtype)
    sizes = layout.list_tensor_sizes(model.architecture, model.mesh.size)
    return next((size for size in sizes if replica_bytes <= size * free_bytes / 2), sizes[-1])


class MemoryBudget:
    """What sampling may use, given the `free_bytes` per device that the training state leaves."""

    def __init__(
        self, model: Transformer, sampling_params: SamplingParams, config: RolloutConfig, free_bytes: int
    ) -> None:
        arch = model.architecture
        page_size = model.block_sizes.page_size
        replica_bytes = layout.get_replica_bytes(arch, model.dtype)
        self.tensor = config.tensor or get_min_tensor_size(model, free_bytes)
        layout.check_tensor_size("rollout.tensor", self.tensor, arch, model.mesh.size)

        self._block_sizes = model.block_sizes
        self._max_slots = config.slots or model.block_sizes.max_slots
        self._prompt_pages = -(-sampling_params.max_prompt_tokens // page_size)
        self._response_pages = -(-sampling_params.max_response_tokens // page_size)
        min_pages = 1 + self._prompt_pages + self._response_pages
        if 0 < config.cache_tokens < min_pages * page_size:
            raise UserError(
                f"rollout.cache_tokens={config.cache_tokens} cannot hold one prompt and response. "
                f"Raise it to {min_pages * page_size}, or lower task.max_context or rollout.max_tokens."
            )
        cache_bytes = _KV_CACHE_FRACTION * (self.tensor * free_bytes - replica_bytes)
        cache_tokens = config.cache_tokens or int(cache_bytes / layout.get_kv_bytes_per_token(model))
        if model.attention == "cudnn":  # It gets all layers' keys as one array, and may index that with 32 bits.
            elements_per_token = arch.layer_count * arch.kv_head_count // self.tensor * arch.head_dim
            cache_tokens = min(cache_tokens, config.cache_tokens or (2**31 - 1) // elements_per_token)
        # These all end in the chunk in which they start, so they need one batch size and are never restored.
        self._has_short_responses = sampling_params.max_response_tokens < 2 * model.block_sizes.decode_chunk
        self._max_pages = max(min_pages, cache_tokens // page_size)

    def get_capacity(self, group_count: int, group_size: int) -> Capacity:
        """For `group_count` groups per replica. If memory allows, the cache holds every response at full length."""
        slots = min(self._max_slots, group_count * group_size)
        prompts = min(group_count, slots)
        required_pages = 1 + prompts * self._prompt_pages + (slots + group_size) * self._response_pages
        return Capacity(
            slots=slots,
            prompts=prompts,
            pages=min(required_pages, self._max_pages),
            page_size=self._block_sizes.page_size,
            prompt_pages=self._prompt_pages,
            response_pages=self._response_pages,
            chunk=self._block_sizes.decode_chunk * (2 if self._has_short_responses else 1),
            group_size=group_size,
            slot_counts=self._list_slot_counts(slots),
        )

    def _list_slot_counts(self, slots: int) -> tuple[int, ...]:
        multiple = min(self._block_sizes.slot_multiple, get_padded_length(slots, _MIN_SLOT_MULTIPLE))
        max_count = -(-slots // multiple) * multiple
        if self._has_short_responses:
            return (max_count,)
        smaller_counts = list_padded_lengths(slots, multiple, per_doubling=2)[:-1]
        return (*self._block_sizes.tail_slot_counts, *smaller_counts, max_count)
