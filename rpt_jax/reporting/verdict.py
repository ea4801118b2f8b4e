"""The report's opening: whether thinking paid, in words, and the positions where it helped or hurt most."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rpt_jax.evaluation.intervals import get_widest_split
from rpt_jax.reporting.tables import format_estimate, format_log_likelihood

Record = dict[str, Any]
_BASELINE_NAMES = {"direct": "direct prediction", "empty_thought": "an empty thought"}
_MIN_DISTINCT_FRACTION = 0.5
_EXAMPLE_COUNT = 10


def build_verdict(series: Sequence[Mapping[str, Any]], training_flops: float) -> list[tuple[str, str]]:
    """Returns an answer and its evidence for each question, about the last evaluation of `series`."""
    evaluation = series[-1]
    return [
        *_judge_baselines(evaluation),
        *_judge_training(series),
        *_describe_cost(evaluation, training_flops),
        *_judge_collapse(evaluation),
    ]


def _select_by_sign(estimate: Mapping[str, Any], positive: str, negative: str, neither: str) -> str:
    return positive if estimate["low"] > 0 else negative if estimate["high"] < 0 else neither


def _judge_baselines(evaluation: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for mode, name in _BASELINE_NAMES.items():
        if mode not in evaluation:
            continue
        difference = get_widest_split(evaluation["difference"][mode])
        reasoning, baseline = (get_widest_split(evaluation[key])["accuracy"] for key in ("reasoning", mode))
        evidence = f"{reasoning:.1%} against {baseline:.1%}: {format_estimate(difference, 'value', '+')} points"
        if difference.get("log_likelihood") is not None:
            evidence += f", and {format_log_likelihood(difference)} nats"
        answer = _select_by_sign(difference, "beat", "lost to", "was not shown to differ from")
        yield f"Thinking {answer} {name}.", f"{evidence}."


def _judge_training(series: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    initial, final = series[0], series[-1]
    if "gain" in final:
        gain = get_widest_split(final["gain"]["reasoning"])
        answer = _select_by_sign(gain, "raised", "lowered", "was not shown to change")
        evidence = f"{format_estimate(gain, 'gain', '+')} points since step 0."
        if initial.get("heldout_loss") and final.get("heldout_loss") and initial is not final:
            evidence += (
                f" The held-out loss went from {initial['heldout_loss']:.3f} to {final['heldout_loss']:.3f} nats."
            )
        yield f"Training {answer} the accuracy after thinking.", evidence


def _describe_cost(evaluation: Mapping[str, Any], training_flops: float) -> Iterator[tuple[str, str]]:
    answer = f"A response has {evaluation['response_tokens']:.1f} tokens on average."
    evidence = f"Training up to this step took {training_flops:.2e} FLOPs." if training_flops else ""
    if flops := evaluation.get("prediction_flops"):
        ratio = flops["reasoning"] / flops["direct"]
        answer, evidence = f"Thinking costs {ratio:.1f} times the FLOPs of direct prediction.", f"{answer} {evidence}"
    yield answer, evidence


def _judge_collapse(evaluation: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if "distinct_thoughts" not in evaluation:
        yield "Collapse of the thoughts was not measured.", "Run the eval command to measure it."
        return
    distinct_fraction, length = evaluation["distinct_thoughts"], evaluation["thought_tokens"]
    if length < 1:
        answer = "The thoughts have collapsed: they are all but empty."
    elif distinct_fraction < _MIN_DISTINCT_FRACTION:
        answer = "The thoughts have collapsed: most repeat another position's."
    else:
        answer = "The thoughts have not collapsed."
    yield answer, f"{distinct_fraction:.0%} are distinct, and they have {length:.1f} tokens on average."


def select_examples(records: Sequence[Record]) -> dict[str, dict[str, list[Record]]]:
    """Returns, by source, the records whose thought "helped" and "hurt" most, each with its `gain` in nats or None.

    They are ranked by the change from direct prediction in accuracy, and then in log-likelihood.
    """
    by_source: dict[str, list[tuple[tuple[float, float], Record]]] = {}
    for record in (record for record in records if "direct_accuracy" in record):
        gain = record["log_likelihood"] - record["direct_log_likelihood"] if "log_likelihood" in record else None
        score = record["accuracy"] - record["direct_accuracy"], gain or 0.0
        by_source.setdefault(record["source"], []).append((score, record | {"gain": gain}))
    examples = {}
    for source, pairs in by_source.items():
        pairs.sort(key=lambda pair: pair[0])
        examples[source] = {
            "helped": [record for score, record in reversed(pairs) if score > (0, 0)][:_EXAMPLE_COUNT],
            "hurt": [record for score, record in pairs if score < (0, 0)][:_EXAMPLE_COUNT],
        }
    return examples
