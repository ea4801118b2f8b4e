"""95% intervals for means over several runs, which count both the seeds and the documents as samples.

The documents' margin is that of the per-position mean over the seeds. The seeds' margin is Student's, of the per-seed
mean over the positions. They add in quadrature. The noise of single outcomes is in both, so the result is conservative.
"""

import math

import numpy as np
from jaxtyping import Float

from rpt_jax.evaluation.intervals import compute_mean_interval, compute_unbounded_interval, get_t_quantile

SeedValues = Float[np.ndarray, "seed position"]
Bounds = tuple[float, float] | None  # None for continuous values.
Estimate = dict[str, float | None]


def estimate_mean(values: SeedValues, documents: np.ndarray, bounds: Bounds) -> Estimate:
    """Also estimates a difference that is paired by seed, given the differences as `values`."""
    if not len(documents):
        return dict.fromkeys(("value", "low", "high"))
    return _combine_margins(values.mean(0), documents, bounds, _compute_seed_margin(values))


def estimate_unpaired_difference(
    values: SeedValues, baseline: SeedValues, documents: np.ndarray, bounds: Bounds
) -> Estimate:
    """For runs with different seeds. A config with one seed is taken to vary between seeds as the other does."""
    if not len(documents):
        return dict.fromkeys(("value", "low", "high"))
    seed_margin = math.hypot(_compute_seed_margin(values), _compute_seed_margin(baseline))
    if min(len(values), len(baseline)) == 1:
        seed_margin *= math.sqrt(len(values) + len(baseline))
    return _combine_margins(values.mean(0) - baseline.mean(0), documents, bounds, seed_margin)


def _compute_seed_margin(values: SeedValues) -> float:
    if (seed_count := len(values)) == 1:
        return 0.0
    return get_t_quantile(seed_count - 1) * float(values.mean(1).std(ddof=1)) / math.sqrt(seed_count)


def _combine_margins(values: np.ndarray, documents: np.ndarray, bounds: Bounds, seed_margin: float) -> Estimate:
    mean = float(values.mean())
    low, high = (
        compute_mean_interval(values, documents, bounds) if bounds else compute_unbounded_interval(values, documents)
    )
    if low is None or high is None:
        return {"value": mean, "low": None, "high": None}
    lower_bound, upper_bound = bounds or (-math.inf, math.inf)
    return {
        "value": mean,
        "low": max(mean - math.hypot(mean - low, seed_margin), lower_bound),
        "high": min(mean + math.hypot(high - mean, seed_margin), upper_bound),
    }
