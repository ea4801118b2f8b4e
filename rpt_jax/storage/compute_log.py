"""The compute log, stored under `ledger`: the model FLOPs and hardware FLOPs of each piece of a run's work."""

import dataclasses
import secrets
import time
from collections.abc import Sequence
from typing import Any

import jax

from rpt_jax.distributed import hosts
from rpt_jax.errors import UserError
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.tracker import COST_STAGES, ComputeTracker

# The stored keys call the model cost "needed", the hardware cost "executed", and the stages "accounts".
_MODEL_KEYS = ("needed_tokens", "needed_flops")
_HARDWARE_KEYS = ("executed_tokens", "executed_flops", "device_hours")
Totals = dict[str, dict[str, float]]


class ComputeLog:
    """Each command appends to a file of its own, so neither a kill nor a concurrent command can damage an entry."""

    def __init__(self, directory: RunDirectory) -> None:
        directory.check_replaceable("ledger.json")
        self._directory = directory
        self._name = f"ledger/{time.time_ns()}_{secrets.token_hex(4)}"

    def record_work(self, work: str, step: int, tracker: ComputeTracker) -> None:
        """Appends the costs of a completed piece of `work`. Every host must call it."""
        costs_by_host = hosts.all_gather_json(
            {stage: dataclasses.asdict(cost) for stage, cost in tracker.costs.items()}
        )
        stages = {}
        for stage, leader_cost in costs_by_host[0].items():
            host_costs = [costs[stage] for costs in costs_by_host if stage in costs]
            stages[stage] = {
                "needed_tokens": leader_cost["model_tokens"],
                "needed_flops": leader_cost["model_flops"],
                "executed_tokens": sum(cost["hardware_tokens"] for cost in host_costs),
                "executed_flops": sum(cost["hardware_flops"] for cost in host_costs),
                "device_hours": leader_cost["seconds"] * jax.device_count() / 3600,
            }
        if stages:
            self._directory.append_records(self._name, [{"work": work, "step": step, "accounts": stages}])

    def write_totals(self) -> Totals:
        """Writes the totals so far to `ledger.json`, and returns them."""
        totals = read_totals(self._directory)
        self._directory.write_result("ledger", totals)
        return totals


def read_totals(directory: RunDirectory) -> Totals:
    return sum_entries(directory.read_compute_log(), len(directory.read_metrics()))


def read_training_flops(directory: RunDirectory, step: int) -> float:
    """Returns the model FLOPs of the warm-up and the steps up to `step`. Scoring and evaluation are not training."""
    step_flops = directory.read_step_flops()[:step]
    if len(step_flops) < step:
        raise UserError(
            f"{directory.path}/metrics.jsonl has {len(step_flops)} of {step} steps. Restore the whole file."
        )
    return read_warm_up_flops(directory) + sum(step_flops)


def read_warm_up_flops(directory: RunDirectory) -> float:
    entries = [entry for entry in directory.read_compute_log() if not entry["step"]]
    return sum_entries(entries, 0)["update"]["needed_flops"]


def sum_entries(entries: Sequence[dict[str, Any]], last_step: int) -> Totals:
    """Returns totals by stage. Lost or repeated work counts each time as hardware cost, and once as model cost."""
    unique_entries = {(entry["work"], entry["step"]): entry for entry in entries if entry["step"] <= last_step}.values()
    totals = {
        stage: {
            key: sum(
                entry["accounts"].get(stage, {}).get(key, 0)
                for entry in (unique_entries if key in _MODEL_KEYS else entries)
            )
            for key in _MODEL_KEYS + _HARDWARE_KEYS
        }
        for stage in COST_STAGES
    }
    return totals | {"total": {key: sum(cost[key] for cost in totals.values()) for key in _MODEL_KEYS + _HARDWARE_KEYS}}
