"""A model as the commands use it: fitted to the devices, with its parameters from files or checkpoints."""

import functools
from dataclasses import replace

import jax
import numpy as np

from rpt_jax.algorithms.memory import fit_model, get_abstract_reference, get_free_bytes
from rpt_jax.algorithms.state import TrainState, cast_for_compute, get_abstract_state, get_base_dtype, initialize_state
from rpt_jax.batch import SamplingParams
from rpt_jax.config.options import Config, RolloutConfig
from rpt_jax.distributed import hardware, hosts
from rpt_jax.distributed.sharding import PyTree, make_mesh, make_mesh_from_array
from rpt_jax.index.builder import Proxy
from rpt_jax.model.checking import verify_attention
from rpt_jax.model.layout import list_tensor_sizes
from rpt_jax.model.transformer import Transformer
from rpt_jax.planning.catalogue import find_chip
from rpt_jax.planning.compute import Workload
from rpt_jax.planning.plan import choose_sampling_tensor
from rpt_jax.pretrained.pretrained import Pretrained
from rpt_jax.rollout.engine import RolloutEngine
from rpt_jax.storage.checkpoints import Checkpoints
from rpt_jax.storage.orbax_files import read_orbax, write_orbax
from rpt_jax.storage.run_directory import RunDirectory


class Policy:
    """A model's files, and its `Transformer` on this run's devices. It holds no parameters."""

    def __init__(self, config: Config, model_files: Pretrained, is_trained: bool = True) -> None:
        self.files = model_files
        self._config = config
        arch = model_files.architecture
        mesh = make_mesh(config.mesh, jax.devices())
        if not is_trained:  # `mesh.tensor` is chosen for the policy, and may not divide this model's KV heads.
            tensor_size = list_tensor_sizes(arch, mesh.shape["tensor"])[-1]
            mesh = make_mesh_from_array(mesh.devices.reshape(mesh.shape["data"], -1, tensor_size))
        device = hardware.get_local_device()
        device = device._replace(memory=min(hosts.all_gather_json(device.memory)))
        model = fit_model(config, arch, model_files.tokenizer.vocab_size, mesh, device)
        self.model: Transformer = verify_attention(model, config.model.attention, config.rollout.group_size)
        self.free_bytes = get_free_bytes(config, self.model, device.memory)

    def load_initial_params(self) -> PyTree:
        return self.files.load_params(self.model.mesh, get_base_dtype(self.model))

    def load_inference_params(self) -> PyTree:
        """Returns the initial parameters in the compute dtype."""
        return self.files.load_params(self.model.mesh, self.model.dtype)

    def load_params(self, run: RunDirectory | None, step: int | None = None) -> tuple[int, PyTree]:
        """Returns the step and variables of a checkpoint, by default the latest, or without a `run` the initial."""
        if not run:
            return 0, self.load_initial_params()
        self.check_matches_run(run)
        with Checkpoints(run.checkpoints) as checkpoints:
            step = checkpoints.select_step(step)
            return step, self.restore_variables(checkpoints, step)

    def check_matches_run(self, run: RunDirectory) -> None:
        run.config.check_same_run(self._config, {"model.name": self.files.fingerprint}, ("model.lora",))

    def load_reference_params(self, state: TrainState, directory: RunDirectory, is_new_run: bool) -> PyTree:
        """Returns the KL term's model, which is the policy of step 0. After a warm-up, `directory` stores it."""
        if not (abstract_params := get_abstract_reference(self._config, self.model)):
            return state.frozen
        if not self._config.train.format_steps:
            return cast_for_compute(self.model, self.load_initial_params())
        if is_new_run:
            write_orbax(directory.reference, cast_for_compute(self.model, state.params))
        if state.frozen and directory.config.read_inputs().began_with_format_1:  # It stored the adapters merged.
            return read_orbax(directory.reference, get_abstract_state(self.model).frozen)
        return state.frozen | read_orbax(directory.reference, abstract_params)

    def initialize_state(self) -> TrainState:
        return initialize_state(self.model, self.load_initial_params(), self._config.seed)

    def restore_state(self, checkpoints: Checkpoints, step: int, initial_task_state: PyTree = None) -> TrainState:
        abstract = get_abstract_state(self.model)
        optional_items = {"average": abstract.params} if self._config.rlp.ema_decay else {}
        optional_items |= {"task_state": initial_task_state} if initial_task_state else {}
        if step and self._config.train.max_staleness:  # A NumPy array is restored with its stored shape.
            optional_items["partial_rollouts"] = {"bytes": np.zeros(1, np.uint8)}
        items = checkpoints.restore(step, weights=abstract.params, optimizer=abstract.optimizer, **optional_items)
        frozen = abstract.frozen and self.load_initial_params()
        return TrainState(items.pop("weights"), frozen=frozen, **items)

    def restore_variables(self, checkpoints: Checkpoints, step: int) -> PyTree:
        abstract = get_abstract_state(self.model)
        frozen = abstract.frozen and self.load_initial_params()
        return frozen | checkpoints.restore(step, weights=abstract.params)["weights"]

    def build_engine(self, sampling_params: SamplingParams, config: RolloutConfig) -> RolloutEngine:
        """The thought's length and the forcing of answers come from `config`."""
        sampling_params = replace(
            sampling_params, max_thought_tokens=config.max_tokens, force_answer=config.force_answer
        )
        config = replace(config, tensor=config.tensor or self._default_sampling_tensor)
        return RolloutEngine(self.model, sampling_params, config, self._config.seed, self.free_bytes)

    @functools.cached_property
    def _default_sampling_tensor(self) -> int:
        """On a device that `plan` does not know, it is 0, which means the fewest devices that fit."""
        if not (chip := find_chip(jax.devices()[0].device_kind)):
            return 0
        workload = Workload.from_config(self._config)
        return choose_sampling_tensor(self._config, self.model, chip, self.free_bytes, workload)

    def as_proxy(self, window_size: int) -> Proxy:
        window_size = min(window_size, self.model.architecture.max_positions)
        return Proxy(self.model, self.files.tokenizer, self.files.fingerprint, window_size, self.load_inference_params)
