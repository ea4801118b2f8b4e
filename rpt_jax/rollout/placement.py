"""Where sampling runs: on replicas, which are whole copies of the model on `rollout.tensor` devices each."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rpt_jax.distributed.sharding import PyTree, make_mesh_from_array
from rpt_jax.model import layout
from rpt_jax.model.transformer import Transformer


@dataclass(frozen=True)
class Placement:
    """A replica group decodes in lockstep. It is the replicas of the fewest hosts that hold whole ones."""

    global_mesh: Mesh
    staging_mesh: Mesh  # The same shape, with the devices in the order of the training mesh.
    model: Transformer  # On the devices of this host's replica group.
    replica_group_index: int
    replica_group_count: int

    @classmethod
    def build(cls, model: Transformer, tensor_size: int) -> Self:
        shape = -1, 1, tensor_size
        devices = np.array(sorted(model.mesh.devices.flat, key=lambda device: (device.process_index, device.id)))
        hosts_per_group = tensor_size // math.gcd(tensor_size, len(devices) // jax.process_count())
        index, count = jax.process_index() // hosts_per_group, jax.process_count() // hosts_per_group
        global_mesh, staging_mesh, local_mesh = (
            make_mesh_from_array(array.reshape(shape))
            for array in (devices, model.mesh.devices, np.split(devices, count)[index])
        )
        return cls(global_mesh, staging_mesh, model.clone(mesh=local_mesh), index, count)

    @property
    def spans_hosts(self) -> bool:
        return self.replica_group_count < jax.process_count()

    @property
    def is_leader(self) -> bool:
        """Whether this host is the first of its replica group."""
        return self.model.mesh.devices.flat[0].process_index == jax.process_index()

    def copy_params(self, params: PyTree) -> PyTree:
        """Casts and reshards the training parameters once, so that no decode step has to gather them."""
        return jax.tree.map(
            self._copy_param, params, layout.get_sharded_shapes(params, self.model.mesh, self.model.dtype)
        )

    def _copy_param(self, param: jax.Array, local_param: Any) -> jax.Array:
        # `device_put` assembles an array in host memory unless it can move whole shards, so a program first makes them.
        param, local_sharding = param.astype(local_param.dtype), local_param.sharding
        if self.global_mesh.size > 1:
            param = _get_resharding_program(local_sharding.update(mesh=self.staging_mesh))(param)
        param = jax.device_put(param, local_sharding.update(mesh=self.global_mesh))
        shards = [shard.data for shard in param.addressable_shards]
        return jax.make_array_from_single_device_arrays(param.shape, local_sharding, shards)


@functools.cache
def _get_resharding_program(sharding: NamedSharding) -> jax.stages.Wrapped:
    return jax.jit(lambda param: param, out_shardings=sharding)
