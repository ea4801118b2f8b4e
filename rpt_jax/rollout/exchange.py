"""Groups as a few flat arrays, in which hosts exchange them and checkpoints store the unfinished ones."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
import safetensors.numpy

from rpt_jax.batch import Grade, Problem, Rollout, RolloutGroup, TokenSequence
from rpt_jax.distributed import hosts

Arrays = dict[str, np.ndarray]
_RESPONSE_DTYPES = {
    "response_ids": np.int32,
    "response_mask": np.bool_,
    "logprobs": np.float32,
    "route_hashes": np.uint32,
}
_NO_INDEX = -1


def all_gather_groups(problems: Sequence[Problem], local_groups: Mapping[int, RolloutGroup]) -> list[RolloutGroup]:
    """Returns the group of each problem, given this host's groups by problem index. Only one host may have each."""
    groups = dict(local_groups)
    if jax.process_count() > 1:
        for message in hosts.all_gather_bytes(safetensors.numpy.save(encode_groups(local_groups))):
            groups.update(decode_groups(problems, safetensors.numpy.load(message)))
    return [groups[index] for index in range(len(problems))]


def encode_groups(groups: Mapping[int, RolloutGroup]) -> Arrays:
    """It omits the prompt of a rollout's first sequence, which is its problem's."""
    rollouts = [rollout for group in groups.values() for rollout in group.rollouts]
    sequences = [sequence for rollout in rollouts for sequence in rollout.sequences]
    arrays = {
        "groups": np.array([(index, len(g.rollouts), len(g.grades)) for index, g in groups.items()], np.int32),
        "rollouts": np.array([(len(rollout.sequences), rollout.truncated) for rollout in rollouts], np.int32),
        "sequences": np.array(
            [(_NO_INDEX if s.dropped_stop_index is None else s.dropped_stop_index, s.stale_count) for s in sequences],
            np.int32,
        ),
    }
    arrays |= _join_parts("later_prompts", [s.prompt_ids for r in rollouts for s in r.sequences[1:]], np.int32)
    for name, dtype in _RESPONSE_DTYPES.items():
        arrays |= _join_parts(name, [getattr(sequence, name) for sequence in sequences], dtype)
    return arrays | _encode_grades([grade for group in groups.values() for grade in group.grades])


def decode_groups(problems: Sequence[Problem], arrays: Arrays) -> Iterator[tuple[int, RolloutGroup]]:
    """The inverse of `encode_groups`."""
    later_prompts, grades = _split_parts(arrays, "later_prompts"), _decode_grades(arrays)
    responses = zip(*(_split_parts(arrays, name) for name in _RESPONSE_DTYPES), strict=True)
    rollout_rows, sequence_rows = iter(arrays["rollouts"].tolist()), iter(arrays["sequences"].tolist())

    def decode_sequence(prompt_ids: np.ndarray) -> TokenSequence:
        (ids, mask, logprobs, route_hashes), (stop_index, stale_count) = next(responses), next(sequence_rows)
        return TokenSequence(
            prompt_ids, ids, mask, logprobs, None if stop_index == _NO_INDEX else stop_index, stale_count, route_hashes
        )

    for index, rollout_count, grade_count in arrays["groups"].tolist():
        rollouts = []
        for sequence_count, is_truncated in itertools.islice(rollout_rows, rollout_count):
            prompts = [problems[index].prompt.ids, *itertools.islice(later_prompts, sequence_count - 1)]
            rollouts.append(Rollout(tuple(map(decode_sequence, prompts)), bool(is_truncated)))
        yield index, RolloutGroup(problems[index], rollouts, list(itertools.islice(grades, grade_count)))


def _encode_grades(grades: Sequence[Grade]) -> Arrays:
    """Components are finite, so NaN marks one that a grade lacks."""
    names = list(dict.fromkeys(name for grade in grades for name in grade.components))
    rows = [
        [g.prediction is not None, g.reward, g.accuracy, *(g.components.get(name, math.nan) for name in names)]
        for g in grades
    ]
    return (
        {"grades": np.array(rows, np.float64)}
        | _join_parts("predictions", [np.frombuffer(grade.prediction or b"", np.uint8) for grade in grades], np.uint8)
        | _join_parts("component_names", [np.frombuffer(name.encode(), np.uint8) for name in names], np.uint8)
    )


def _decode_grades(arrays: Arrays) -> Iterator[Grade]:
    names = [name.tobytes().decode() for name in _split_parts(arrays, "component_names")]
    for row, prediction in zip(arrays["grades"].tolist(), _split_parts(arrays, "predictions"), strict=True):
        has_prediction, reward, accuracy, *values = row
        components = {name: value for name, value in zip(names, values, strict=True) if not math.isnan(value)}
        yield Grade(prediction.tobytes() if has_prediction else None, reward, accuracy, components)


def _join_parts(name: str, parts: Sequence[np.ndarray], dtype: type) -> Arrays:
    values = np.concatenate([np.zeros(0, dtype), *parts], dtype=dtype)
    return {name: values, f"{name}_bounds": np.cumsum([0, *map(len, parts)])}


def _split_parts(arrays: Arrays, name: str) -> Iterator[np.ndarray]:
    return (arrays[name][start:end] for start, end in itertools.pairwise(arrays[f"{name}_bounds"].tolist()))
