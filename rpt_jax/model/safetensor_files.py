"""Params in Hugging Face's safetensors layout, read one shard at a time and written one file at a time."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax import traverse_util

from rpt_jax import files
from rpt_jax.distributed.sharding import PyTree, replicate_tree
from rpt_jax.errors import UserError

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FILE_BYTES = 2 * 2**30
_EMBEDDING_NAME = "model.embed_tokens.weight"
_HEAD_NAME = "lm_head.weight"
# Any other dtype is quantised, and is meaningless without its scales.
_FLOAT_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_COMPARED_ROW_COUNT = 4096
_STACKED_MODULES = ("layers", "experts")
# A multimodal model's decoder is stored under "language_model.model" or "model.language_model".
_LANGUAGE_MODEL_PREFIX = "language_model."


def _get_stack_rank(path: tuple[str, ...]) -> int:
    """Returns how many leading axes of the param at `path` index separate tensors of a file."""
    return sum(name in _STACKED_MODULES for name in path)


def _list_tensor_names(path: tuple[str, ...], shape: tuple[int, ...]) -> list[str]:
    """Returns the Hugging Face tensor names of the param at `path`: one per layer and expert if it is stacked."""
    pattern = ".".join(f"{name}.{{}}" if name in _STACKED_MODULES else name for name in path)
    prefix = "" if path[0] == "lm_head" else "model."
    return [prefix + pattern.format(*index) for index in np.ndindex(shape[: _get_stack_rank(path)])]


def list_weight_files(directory: epath.Path) -> list[epath.Path]:
    if (directory / _SINGLE_FILE).exists():
        return [directory / _SINGLE_FILE]
    if (directory / _INDEX_FILE).exists():
        return [directory / name for name in _read_shard_names(directory)]
    raise UserError(
        f"{directory} has no {_SINGLE_FILE} and no {_INDEX_FILE}. Pickled weights (.bin, .pt) are never loaded."
    )


def list_checkpoint_files(directory: epath.Path) -> list[str]:
    """Returns the relative paths of the files that `read_weights` needs, or none if `directory` has no weights."""
    if (directory / _SINGLE_FILE).exists():
        return [_SINGLE_FILE]
    return [*_read_shard_names(directory), _INDEX_FILE] if (directory / _INDEX_FILE).exists() else []


def _read_shard_names(directory: epath.Path) -> list[str]:
    names = sorted(set(files.read_json(directory / _INDEX_FILE).get("weight_map", {}).values()))
    if outside_names := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
        raise UserError(f"{directory / _INDEX_FILE} names {outside_names[0]!r}, which is outside its directory.")
    return names


def is_output_name(name: str) -> bool:
    """Returns whether `write_params` can create a file called `name`."""
    return name in (_SINGLE_FILE, _INDEX_FILE) or bool(re.fullmatch(r"model-\d{5}\.safetensors", name))


def _open_tensors(directory: epath.Path) -> dict[str, Any]:
    """Returns a lazy view of each stored tensor, by name. Raises if a weight has a quantised dtype."""
    tensors: dict[str, Any] = {}
    for path in list_weight_files(directory):
        try:
            file = safetensors.safe_open(str(path), framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} is missing, cut off or damaged ({error}). Copy or download it again.") from None
        # `get_tensor` would copy the whole tensor.
        tensors |= {name.replace(_LANGUAGE_MODEL_PREFIX, ""): file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    dtypes = {name: tensor.get_dtype() for name, tensor in tensors.items() if name.endswith(("weight", "proj.bias"))}
    if quantized_names := sorted(name for name, dtype in dtypes.items() if dtype not in _FLOAT_DTYPES):
        name = quantized_names[0]
        raise UserError(
            f"{directory} has {len(quantized_names)} quantised tensors, such as {name} of dtype {dtypes[name]}. "
            f"Use the unquantised model, with dtype {', '.join(_FLOAT_DTYPES)}."
        )
    return tensors


def has_distinct_head(directory: epath.Path) -> bool:
    """Returns whether `directory` stores both an embedding and an output head, and their values differ."""
    tensors = _open_tensors(directory)
    if _EMBEDDING_NAME not in tensors or _HEAD_NAME not in tensors:
        return False
    embedding, head = tensors[_EMBEDDING_NAME], tensors[_HEAD_NAME]
    if embedding.get_shape() != head.get_shape():
        return True
    row_count = head.get_shape()[0]
    for start in range(0, row_count, _COMPARED_ROW_COUNT):
        rows = slice(start, min(start + _COMPARED_ROW_COUNT, row_count))
        if not np.array_equal(embedding[rows].astype(np.float32), head[rows].astype(np.float32)):
            return True
    return False


def find_tensors(directory: epath.Path, shapes: PyTree, tied_head: bool = False) -> dict[str, Any]:
    """Returns a lazy view of each stored tensor, after checking the file headers against `shapes`."""
    tensors = _open_tensors(directory)
    if tied_head and _HEAD_NAME in tensors:  # The shared matrix may be stored under either name.
        tensors.setdefault(_EMBEDDING_NAME, tensors[_HEAD_NAME])
    for path, param in traverse_util.flatten_dict(shapes["params"]).items():
        shape = list(param.shape[_get_stack_rank(path) :])
        for name in _list_tensor_names(path, param.shape):
            if name not in tensors or tensors[name].get_shape() != shape:
                raise UserError(f"The weights in {directory} do not match its config.json: no {name} of shape {shape}.")
    return tensors


def read_params(directory: epath.Path, abstract_params: PyTree, tied_head: bool = False) -> PyTree:
    """Returns params with the dtypes and shardings of `abstract_params`. Each host reads only its devices' shards."""
    tensors = find_tensors(directory, abstract_params, tied_head)

    def read_param(path: tuple[Any, ...], param: jax.ShapeDtypeStruct) -> jax.Array:
        views = [tensors[name] for name in _list_tensor_names(path[1:], param.shape)]

        def read_shard(index: Any) -> np.ndarray:
            if rank := _get_stack_rank(path):  # No mesh shards those axes.
                stack = np.stack([view[index[rank:]] for view in views]).astype(param.dtype, copy=False)
                return stack.reshape(*param.shape[:rank], *stack.shape[1:])
            return views[0][index].astype(param.dtype, copy=False)

        return jax.make_array_from_callback(param.shape, param.sharding, read_shard)

    return traverse_util.path_aware_map(read_param, abstract_params)


def write_params(directory: epath.Path, params: PyTree, is_writer: bool) -> str | None:
    """Saves `params`, with one file's tensors in host memory at a time. Every host must call it.

    The host with `is_writer` writes the files and returns a digest of the tensors' names, dtypes, shapes and
    bytes, which is independent of the mesh and of the division into files. Other hosts return None.
    """
    total_bytes = sum(param.nbytes for param in jax.tree.leaves(params))
    weight_map: dict[str, str] = {}
    tensor_digests: dict[str, str] = {}
    for file_index, tensors in enumerate(_group_into_files(params), 1):
        name = _SINGLE_FILE if total_bytes <= _FILE_BYTES else f"model-{file_index:05d}.safetensors"
        weight_map |= dict.fromkeys(tensors, name)
        if is_writer:
            files.write_atomically(directory / name, safetensors.numpy.save(tensors, metadata={"format": "pt"}))
            tensor_digests |= {tensor_name: _hash_tensor(tensor) for tensor_name, tensor in tensors.items()}
    if is_writer and total_bytes > _FILE_BYTES:
        files.write_json(directory / _INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
    return files.compute_fingerprint(tensor_digests) if is_writer else None


def compute_weights_digest(subtrees: Iterable[PyTree]) -> str:
    """Returns the digest that `write_params` gives for the union of `subtrees`. Every host must call it."""
    return files.compute_fingerprint(
        {name: _hash_tensor(tensor) for subtree in subtrees for name, tensor in _gather_tensors(subtree)}
    )


def read_weights_digest(directory: epath.Path) -> str | None:
    """Returns the digest that `write_params` gives for the tensors in `directory`, or None if they are unreadable."""
    tensor_digests = {}
    try:
        for path in list_weight_files(directory):
            for name, tensor in safetensors.deserialize(path.read_bytes()):  # `safe_open` cannot read gs://.
                values = np.frombuffer(tensor["data"], _FLOAT_DTYPES[tensor["dtype"]])
                tensor_digests[name] = _hash_tensor(values.reshape(tensor["shape"]))
    except (UserError, FileNotFoundError, KeyError, safetensors.SafetensorError):
        return None
    return files.compute_fingerprint(tensor_digests)


def _hash_tensor(tensor: np.ndarray) -> str:
    content = tensor.ravel().view(np.uint8)  # The buffer protocol has no bfloat16.
    return files.compute_fingerprint([tensor.dtype.name, tensor.shape, hashlib.sha256(content.data).hexdigest()])


def _group_into_files(params: PyTree) -> Iterator[dict[str, np.ndarray]]:
    """Yields the tensors of each file. Only a file with a single tensor can exceed `_FILE_BYTES`."""
    tensors: dict[str, np.ndarray] = {}
    for name, tensor in _gather_tensors(params):
        if tensors and tensor.nbytes + sum(other.nbytes for other in tensors.values()) > _FILE_BYTES:
            yield tensors
            tensors = {}
        tensors[name] = tensor
    yield tensors


def _gather_tensors(params: PyTree) -> Iterator[tuple[str, np.ndarray]]:
    # Sorted, so that the division into files does not depend on the insertion order of `params`.
    for path, param in sorted(traverse_util.flatten_dict(params["params"]).items()):
        layer_indices = range(len(param)) if path[0] == "layers" else [None]
        arrays = (np.asarray(_gather_tensor(param, index, param.sharding.mesh)) for index in layer_indices)
        tensors = itertools.chain.from_iterable(arrays) if "experts" in path else arrays
        yield from zip(_list_tensor_names(path, param.shape), tensors, strict=True)


@functools.partial(jax.jit, static_argnames="mesh")
def _gather_tensor(param: jax.Array, layer_index: int | None, mesh: jax.sharding.Mesh) -> jax.Array:
    return replicate_tree(param if layer_index is None else param[layer_index], mesh)
