"""95% confidence intervals, and the entropy splits of held-out positions.

Documents are the independent units, and the estimate is the mean over their positions. With few documents, or a few
large ones, the sample often lacks the documents that matter most, so a bootstrap or a t interval is too narrow.
`compute_mean_interval` therefore generalizes Wilson's interval, which evaluates the variance at the interval's end
instead of at the estimate. For 0/1 values in documents of one position it is Wilson's interval, but for the
jackknife's factor of n / (n - 1) and a continuity correction of 1 / (2 n).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rpt_jax.task.selection import SPLITS

Z_95 = 1.959964
# Student's two-sided quantile by the inverse of the degrees of freedom. It is convex, so interpolation overestimates.
_T_95 = {0: Z_95, 1 / 20: 2.086, 1 / 10: 2.228, 1 / 5: 2.571, 1 / 3: 3.182, 1 / 2: 4.303, 1: 12.706}
ACCURACY_BOUNDS = (0.0, 1.0)
DIFFERENCE_BOUNDS = (-1.0, 1.0)
# These are calibrated by simulation. After changing one, run `benchmarks/intervals.py`.
_DEVIATION_FACTOR = 1.5
_SIZE_IMBALANCE_FACTOR = 3.5
_SIZE_TREND_FACTOR = 6.0


def get_split_masks(outcomes: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns a boolean mask over `outcomes` for each split. The first one holds every outcome.

    That is `easy`, or `all` for problems without entropy and where a `task.selection` hook chose easier positions.
    """
    entropy = np.array(outcomes.get("entropy", ()))
    masks = {split: entropy > threshold for split, threshold in SPLITS.items() if "entropy" in outcomes}
    return masks if masks and masks["easy"].all() else {"all": np.ones(len(outcomes["document"]), bool)} | masks


def get_widest_split[T](by_split: Mapping[str, T]) -> T:
    return next(iter(by_split.values()))


def compute_mean_interval(
    values: np.ndarray, documents: np.ndarray, bounds: tuple[float, float] = ACCURACY_BOUNDS
) -> tuple[float, float]:
    """Returns a 95% interval for the mean of `values`, which lie within `bounds` and are clustered by `documents`."""
    _, document_indices, sizes = np.unique(documents, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return bounds
    mean = float(values.mean())
    position_weight = 1 / len(values)
    size_fractions = sizes / len(values)
    residuals = np.bincount(document_indices, values - mean) * position_weight
    variance = _estimate_variance(values, residuals, size_fractions)

    # The expected weight of a random position's document. Its inverse is Kish's effective number of documents.
    document_weight = np.sum(size_fractions**2)
    excess_weight = max(document_weight - position_weight, 0.0)
    # An unsampled document may deviate by a multiple of the documents' standard deviation, more so if sizes differ.
    size_imbalance = 1 - 1 / (len(sizes) * document_weight)
    document_std = math.sqrt(variance / document_weight)
    unsampled_deviation = document_std * (_DEVIATION_FACTOR + _SIZE_IMBALANCE_FACTOR * size_imbalance)
    # If few documents vary at all, that standard deviation is unreliable, and one may lie at a bound as a whole.
    varying_count = _count_varying_documents(values, document_indices, sizes)
    extreme_fraction = 1 / ((1 + varying_count) * (bounds[1] - bounds[0]))
    # Unsampled documents tend to be the large ones, so a trend with size extends the interval in its direction.
    size_trend = _SIZE_TREND_FACTOR * math.sqrt(document_weight) * np.dot(residuals, np.log(sizes))

    def compute_margin(distance: float, trend: float) -> float:
        deviation = distance * extreme_fraction + unsampled_deviation
        variance_slope = distance * position_weight + deviation * excess_weight
        return _solve_score_margin(variance, variance_slope, distance) + position_weight / 2 + max(trend, 0.0)

    low = mean - compute_margin(mean - bounds[0], -size_trend)
    high = mean + compute_margin(bounds[1] - mean, size_trend)
    return float(max(low, bounds[0])), float(min(high, bounds[1]))


def compute_unbounded_interval(values: np.ndarray, documents: np.ndarray) -> tuple[float, float] | tuple[None, None]:
    """Returns a 95% interval for the mean of continuous `values`, such as log-likelihoods. It needs two documents.

    It is Student's, with the jackknife's variance and Kish's effective number of documents.
    """
    _, document_indices, sizes = np.unique(documents, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return None, None
    mean = float(values.mean())
    size_fractions = sizes / len(values)
    variance = _estimate_variance(values, np.bincount(document_indices, values - mean) / len(values), size_fractions)
    degrees_of_freedom = max(1 / np.sum(size_fractions**2) - 1, 1)
    margin = get_t_quantile(degrees_of_freedom) * math.sqrt(variance)
    return mean - margin, mean + margin


def get_t_quantile(degrees_of_freedom: float) -> float:
    """Returns the factor of Student's two-sided 95% interval."""
    return float(np.interp(1 / degrees_of_freedom, list(_T_95), list(_T_95.values())))


def estimate_proportion(success_count: int, trial_count: int, key: str) -> dict[str, float]:
    """Returns the success rate under `key`, with Wilson's continuity-corrected 95% interval for independent trials."""

    def compute_upper_bound(event_count: int) -> float:
        fraction = min((event_count + 0.5) / trial_count, 1.0)
        variance = fraction * (1 - fraction) / trial_count
        return fraction + _solve_score_margin(variance, (1 - fraction) / trial_count, 1 - fraction)

    return {
        key: success_count / trial_count,
        "low": 1 - compute_upper_bound(trial_count - success_count),
        "high": compute_upper_bound(success_count),
        "count": trial_count,
    }


def _estimate_variance(values: np.ndarray, residuals: np.ndarray, size_fractions: np.ndarray) -> float:
    """Returns the leave-one-document-out jackknife of the mean, or the variance for independent positions if larger."""
    jackknife_variance = np.sum((residuals / (1 - size_fractions)) ** 2) * (1 - 1 / len(residuals))
    return max(jackknife_variance, values.var() / len(values))


def _count_varying_documents(values: np.ndarray, document_indices: np.ndarray, sizes: np.ndarray) -> int:
    """Returns the number of documents, minus the largest number that have the same constant value."""
    document_values = np.empty(len(sizes))
    document_values[document_indices] = values
    is_constant = np.bincount(document_indices, values != document_values[document_indices]) == 0
    _, document_counts = np.unique(document_values[is_constant], return_counts=True)
    return len(sizes) - int(document_counts.max(initial=0))


def _solve_score_margin(variance: float, variance_slope: float, distance: float) -> float:
    """Solves `margin^2 = z^2 (variance + variance_slope * margin) (1 - margin / distance)` for `margin >= 0`.

    `distance` is that from the estimate to the bound. The right side is z^2 times the estimate's variance if unsampled
    data moved the mean by `margin`. Wilson's interval has `variance_slope = distance / n`.
    """
    if distance <= 0:
        return 0.0
    quadratic = 1 + Z_95**2 * variance_slope / distance
    linear = Z_95**2 * (variance_slope - variance / distance)
    return (linear + math.sqrt(linear**2 + 4 * quadratic * Z_95**2 * variance)) / (2 * quadratic)
