"""The update: accumulates the gradient of a batch of examples over microbatches, and applies it."""

import collections
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpt_jax.algorithms.examples import Example, Microbatch, pack_examples
from rpt_jax.algorithms.loss import GrpoLoss
from rpt_jax.algorithms.optimizer import apply_gradient, compute_norm
from rpt_jax.algorithms.state import TrainState, cast_for_compute, get_abstract_state
from rpt_jax.config.options import OptimConfig
from rpt_jax.distributed import signals
from rpt_jax.distributed.hardware import jit_with_model
from rpt_jax.distributed.sharding import PyTree, replicate_tree, shard_rows
from rpt_jax.forest import TargetIndices
from rpt_jax.model import flops, layout
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.attention import compute_forest_forward
from rpt_jax.model.head import compute_summed_loss
from rpt_jax.model.transformer import Transformer
from rpt_jax.tracker import ComputeCost, get_tracker, track_stage

Metrics = dict[str, float]
ExampleOutputs = dict[str, np.ndarray]  # The outputs of the loss for one example's targets.
DEFAULT_LOSS = GrpoLoss()


def update_policy(
    model: Transformer,
    state: TrainState,
    examples: list[Example],
    config: OptimConfig,
    learning_rate: float,
    loss: GrpoLoss = DEFAULT_LOSS,
) -> tuple[TrainState, Metrics]:
    """Returns the new state, which reuses the memory of `state`, and the metrics of the batch's first update."""
    metrics: Metrics = {}
    for update_index in range(loss.config.updates_per_batch):
        is_first = update_index == 0  # After it, the state that a checkpoint would need is overwritten.
        with track_stage("gradient"):
            gradient, outputs = compute_gradient(model, state.variables, examples, loss, is_interruptible=is_first)
        with track_stage("optimizer"):
            state, norm = apply_gradient(model, state, gradient, learning_rate, config)
        del gradient  # Before the next update allocates its own.
        if is_first:
            metrics = {"grad_norm": norm, "skipped_update": 0} | summarize_outputs(examples, outputs)
        if not math.isfinite(norm):
            return state, metrics | {"grad_norm": norm, "skipped_update": int(is_first)}
        pairs = list(zip(examples, outputs, strict=True))
        if is_first:
            examples = [example.replace_loss_inputs(old_logprobs=output["logprob"]) for example, output in pairs]
        else:
            clipped = [output["clipped"] for example, output in pairs if example.sampler_logprobs is not None]
            metrics["clipped"] = _compute_mean(clipped)
    return state, metrics


def compute_gradient(
    model: Transformer,
    variables: PyTree,
    examples: Sequence[Example],
    loss: GrpoLoss = DEFAULT_LOSS,
    is_interruptible: bool = False,
) -> tuple[PyTree, list[ExampleOutputs]]:
    """Returns the gradient of the examples' summed loss, and the outputs of `loss` for each example."""
    variables = cast_for_compute(model, variables)
    gradient = _make_zero_gradient(model)
    tracker = get_tracker()
    tracker.add_model_cost(compute_update_cost(model.architecture, examples))
    outputs: list[ExampleOutputs] = [{} for _ in examples]

    def unpack_outputs(indices: TargetIndices, packed_outputs: dict[str, jax.Array]) -> None:
        for name, array in packed_outputs.items():
            for example_index, values in indices.gather(np.asarray(array)).items():
                outputs[example_index][name] = values

    previous = None
    for microbatch, indices in pack_examples(model, examples):
        tracker.add_hardware_cost(
            flops.compute_forest_hardware_cost(model, microbatch.forest, indices.counts, with_backward=True)
        )
        microbatch = shard_rows(microbatch, model.mesh)
        jax.block_until_ready(gradient)  # If it were queued sooner, two passes would hold their workspace at once.
        if is_interruptible:
            signals.raise_if_signalled()
        gradient, packed_outputs = add_gradient(model, variables, gradient, microbatch, loss)
        if previous:  # While the devices run this microbatch. They then hold the outputs of two at most.
            unpack_outputs(*previous)
        previous = indices, packed_outputs
    if previous:
        unpack_outputs(*previous)
    return gradient, outputs


@jit_with_model(donate="total", static=("loss",))
def add_gradient(
    model: Transformer, variables: PyTree, total: PyTree, microbatch: Microbatch, loss: GrpoLoss = DEFAULT_LOSS
) -> tuple[PyTree, PyTree]:
    """Adds a microbatch's gradient to `total`, for the collections of `variables` that `total` has."""

    def compute_loss(trained_variables: PyTree) -> tuple[jax.Array, PyTree]:
        params = variables | trained_variables
        hidden, _, route_hashes = compute_forest_forward(model, params, microbatch.forest)
        value, outputs = compute_summed_loss(
            model, loss, model.get_head(params), hidden, microbatch.targets, microbatch.loss_inputs
        )
        if route_hashes is not None:
            outputs["route_hash"] = jnp.take_along_axis(
                route_hashes, jnp.asarray(microbatch.targets.packed_indices), axis=1
            )
        return value, outputs

    gradient, outputs = jax.grad(compute_loss, has_aux=True)({name: variables[name] for name in total})
    total = layout.constrain_sharding(optax.tree.add(total, gradient), get_abstract_state(model).params)
    return total, replicate_tree(outputs, model.mesh)


def summarize_outputs(examples: Sequence[Example], outputs: Sequence[ExampleOutputs]) -> Metrics:
    """Returns the loss, the distance from the sampler's log-probabilities, and the mean of any other term."""
    terms = collections.defaultdict(list)
    gaps = []
    for example, output in zip(examples, outputs, strict=True):
        if example.metric_name:
            terms[example.metric_name].append(-output["logprob"])
        if example.sampler_logprobs is not None:
            stale_count = len(example.target_ids) - len(example.sampler_logprobs)
            gaps.append(np.abs(output["logprob"][stale_count:] - example.sampler_logprobs))
            if (hashes := example.route_hashes) is not None and len(hashes):
                terms["routing_mismatch"].append(output["route_hash"][-len(hashes) :] != hashes)
            for name in filter(output.__contains__, ("kl", "entropy")):
                terms[name].append(output[name])
    return {name: _compute_mean(values) for name, values in terms.items()} | {
        "loss": float(sum(output["loss"].sum(dtype=np.float64) for output in outputs)),
        "logprob_gap_mean": _compute_mean(gaps),
        "logprob_gap_max": float(np.max([0, *(gap.max(initial=0) for gap in gaps)])),
    }


def is_gradient_finite(model: Transformer, examples: Sequence[Example], loss: GrpoLoss, variables: PyTree) -> bool:
    """Tests `variables` on the shortest microbatch of `examples`, which an update on them has already compiled."""
    [(microbatch, _)] = collections.deque(pack_examples(model, examples), maxlen=1)
    variables = cast_for_compute(model, variables)
    gradient, _ = add_gradient(model, variables, _make_zero_gradient(model), shard_rows(microbatch, model.mesh), loss)
    return math.isfinite(float(compute_norm(model, gradient)))


def compute_update_cost(arch: Architecture, examples: Sequence[Example]) -> ComputeCost:
    target_count = sum(len(example.target_ids) for example in examples)
    forward = flops.compute_model_cost(arch, [example.input_ids for example in examples], target_count)
    return ComputeCost(forward.tokens, flops.count_training_passes(arch) * forward.flops)


def _compute_mean(arrays: Sequence[np.ndarray]) -> float:
    return float(np.concatenate(arrays).mean()) if any(map(len, arrays)) else 0.0


@functools.partial(jax.jit, static_argnames="model")
def _make_zero_gradient(model: Transformer) -> PyTree:
    abstract_params = get_abstract_state(model).params
    zeros = jax.tree.map(lambda param: jnp.zeros(param.shape), abstract_params)
    return layout.constrain_sharding(zeros, abstract_params)
