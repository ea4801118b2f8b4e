"""Times one decode step under each variant of the decode program. `gpu.py --decode-variants` runs it."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import math
import sys
import threading
import time
import types
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import step_rpt_jax
import workload

from rpt_jax.algorithms.memory import fit_model
from rpt_jax.batch import PendingGroup, Problem, Prompt, RequestKey, SamplingParams
from rpt_jax.distributed import hardware
from rpt_jax.distributed.sharding import make_mesh, shard_rows
from rpt_jax.model import layout
from rpt_jax.model.architecture import Architecture
from rpt_jax.planning.simulation import StubExecutor
from rpt_jax.rollout import cache, decode
from rpt_jax.rollout.capacity import MemoryBudget
from rpt_jax.rollout.loop import Quota, complete_requests
from rpt_jax.rollout.sampler import build_request


class Variant(NamedTuple):
    block_sizes: dict
    compiler_options: dict
    has_cache_per_layer: bool = False
    has_one_attention_call: bool = False


STATIC_LOOP = {"has_static_decode_loop": True}
UNROLLED = {"unrolls_decode_layers": True, "unstack_threshold": 0}
LOOP_GRAPH = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}
VARIANTS = {
    "default": Variant({}, {}),
    "a batch of 8 slots": Variant({"slot_multiple": 8}, {}),
    "fixed trip count, no cond": Variant(STATIC_LOOP, {}),
    "unrolled layers, per-layer matrices": Variant(UNROLLED, {}),
    "unrolled, with merged QKV and gate-up products": Variant(UNROLLED, {"xla_gpu_dot_merger_threshold_mb": 64}),
    "unrolled, a cache per layer": Variant(UNROLLED, {}, has_cache_per_layer=True),
    "unrolled, one attention call": Variant(UNROLLED, {}, has_one_attention_call=True),
    "unrolled, fixed trip count": Variant(UNROLLED | STATIC_LOOP, {}),
    "unrolled, the loop in a CUDA graph": Variant(
        UNROLLED, LOOP_GRAPH | {"xla_gpu_enable_dynamic_slice_fusion": False}
    ),
}
TRACING_LOCK = threading.Lock()  # A variant's patches are global.


class InputRecorder(StubExecutor):
    def decode(self, inputs):
        self.last_inputs = inputs
        return super().decode(inputs)


def build_last_chunk(model, config, rollout_count, length):
    """Returns the capacity, and the last chunk of `rollout_count` responses of `length` tokens."""
    page_size = model.block_sizes.page_size
    # `join_page_tables` requires whole pages, and a prompt's last token is stored with the response.
    prompt_length = math.ceil(length / 2 / page_size) * page_size + 1
    params = SamplingParams(prompt_length, length, frozenset())
    group_count = rollout_count // workload.GROUP_SIZE
    capacity = MemoryBudget(model, params, config.rollout, 2**40).get_capacity(group_count, workload.GROUP_SIZE)
    group = PendingGroup(RequestKey(0, 0, 0), Problem(Prompt(np.zeros(prompt_length, np.int32))))
    requests = [build_request(group, params, workload.GROUP_SIZE) for _ in range(group_count)]
    list(complete_requests(recorder := InputRecorder(capacity), requests, Quota(group_count)))
    return capacity, recorder.last_inputs


def join_page_tables(inputs, page_size):
    """Returns `inputs` in which each response's page table starts with the pages of its prompt."""
    prompts, responses, _, slot_to_prompt = inputs.metadata
    prompt_length = prompts.lengths.max()
    prompt_pages = np.take_along_axis(prompts.pages, slot_to_prompt[..., :1], axis=1)[..., : prompt_length // page_size]
    joined = cache.PageTable(np.concatenate([prompt_pages, responses.pages], -1), prompt_length + responses.lengths)
    return inputs._replace(metadata=inputs.metadata._replace(responses=joined))


def skip_shared_prompts(*_):
    return types.SimpleNamespace(merge_with=lambda output: output)


def attend_in_layer_cache(model, metadata, q, k, v, _, kv_cache):
    """Uses the first of the per-layer arrays and moves it to the end, which copies nothing once layers are unrolled."""
    first = cache.KVCache(kv_cache.keys[0], kv_cache.values[0])
    output, first = cache.attend_in_cache(model, metadata, q, k, v, jnp.int32(0), first)
    return output, cache.KVCache(*([*layers[1:], layer] for layers, layer in zip(kv_cache, first, strict=True)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def make_random_cache(model, page_count, is_per_layer):
    shape = cache.allocate_cache.eval_shape(model, page_count).keys.shape
    arrays = (jax.random.normal(jax.random.key(seed), shape, model.dtype) for seed in range(2))
    return cache.KVCache(*(jnp.split(array, shape[1], 1) if is_per_layer else array for array in arrays))


def compile_variant(variant, model, config, params, rollout_count, length):
    """Returns a function that runs the variant and returns its metrics."""
    model = model.clone(block_sizes=dataclasses.replace(model.block_sizes, **variant.block_sizes))
    capacity, inputs = build_last_chunk(model, config, rollout_count, length)
    if variant.has_one_attention_call:
        inputs = join_page_tables(inputs, model.block_sizes.page_size)
    inputs = shard_rows(inputs, model.mesh)
    params = layout.add_unstacked_matrices(params, model.block_sizes.unstack_threshold)
    cache_arguments = model, capacity.pages, variant.has_cache_per_layer
    program = jax.jit(
        lambda params, kv_cache, inputs: decode.decode_chunk.__wrapped__(model, params, kv_cache, inputs, 0, 0.8, ()),
        donate_argnums=1,
        compiler_options=hardware.COMPILER_OPTIONS | variant.compiler_options,
    )
    with TRACING_LOCK, contextlib.ExitStack() as patches:
        if variant.has_cache_per_layer:
            patches.enter_context(mock.patch.object(decode, "attend_in_cache", attend_in_layer_cache))
        if variant.has_one_attention_call:
            patches.enter_context(mock.patch.object(cache, "_attend_to_shared_prompts", skip_shared_prompts))
        traced = program.trace(params, make_random_cache.eval_shape(*cache_arguments), inputs)
    start_time = time.perf_counter()
    compiled = traced.lower().compile()
    compile_seconds = time.perf_counter() - start_time

    def measure_step():
        kv_cache = make_random_cache(*cache_arguments)

        def run_chunk():
            nonlocal kv_cache
            (_, logprobs), kv_cache = compiled(params, kv_cache, inputs)
            return logprobs

        return {
            "compile": compile_seconds,
            "logprob": float(np.asarray(run_chunk())[0, :rollout_count, 0].mean()),
            "milliseconds": 1000 * hardware.measure_min_seconds(run_chunk) / capacity.chunk,
        }

    return measure_step


def main():
    arch_fields, names, rollout_counts, length = json.loads(sys.argv[1])
    arch, config = Architecture(**arch_fields), step_rpt_jax.make_config("random")
    mesh = make_mesh(config.mesh, jax.devices()[:1])
    model = fit_model(config, arch, arch.padded_vocab_size, mesh, hardware.get_local_device())
    params = layout.initialize_params(arch, mesh, model.dtype, seed=0)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        futures = {
            (name, count): threads.submit(compile_variant, VARIANTS[name], model, config, params, count, length)
            for name in names
            for count in rollout_counts
        }
    for (name, count), future in futures.items():
        try:
            workload.report_metrics(name=name, count=count, **future.result()())
        except jax.errors.JaxRuntimeError as error:  # The other variants are still worth timing.
            print(f"{name} failed with {count} rollouts: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
