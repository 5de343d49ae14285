"""Summarize the yield of good nuclei in each sample, and test whether the selection is biased."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array

DEFAULT_TARGET_COUNT = 100
BIAS_FEATURES = ("size", "shape", "brightness")
_CURVE_FRACTIONS = np.linspace(0, 1, 41)
_MIN_REPORTED_EFFECT_SIZE = 0.3
"""The absolute Cohen's d above which selection bias is reported."""
_Z_95 = 1.96


class _Moments(NamedTuple):
    """The weighted moments of one feature, with one element per sample."""

    weight_sum: pd.Series[float]
    mean: pd.Series[float]
    squared_deviation_sum: pd.Series[float]


def summarize_sample_yield(
    nuclei: pd.DataFrame, sample_indices: Array, image_counts: Mapping[str, int], target_count: int
) -> pd.DataFrame:
    """Compute the rows of quality.csv, whose columns docs/columns.md defines.

    Parameters
    ----------
    nuclei
        One row per nucleus, with the predicted `quality`, the `effective_quality`, the `usable`
        flag, the selection `weight`, and the `BIAS_FEATURES`.
    sample_indices : (nuclei,) integer array
        The index of each nucleus's sample in `image_counts`.
    image_counts
        The number of images in each sample, by sample name. The result has one row per key.
    target_count
        The number of good nuclei per sample from which `more_images` is computed.
    """
    sample_count = len(image_counts)
    is_usable = nuclei["usable"].to_numpy(float)
    weights = nuclei["weight"].to_numpy(float)
    yield_table = pd.DataFrame({"sample": list(image_counts), "images": list(image_counts.values())})
    yield_table["nuclei"] = np.bincount(sample_indices, minlength=sample_count)

    def sum_by_sample(values: Array) -> pd.Series[float]:
        return pd.Series(np.bincount(sample_indices, values, sample_count))

    def compute_moments(values: Array, row_weights: Array) -> _Moments:
        weight_sum, value_sum, square_sum = (sum_by_sample(row_weights * values**power) for power in range(3))
        mean = value_sum / weight_sum
        return _Moments(weight_sum, mean, square_sum - value_sum * mean)

    yield_table["quality_score"] = sum_by_sample(nuclei["quality"].to_numpy(float)) / yield_table["nuclei"]
    yield_table["expected_good"] = sum_by_sample(nuclei["effective_quality"].to_numpy(float) * is_usable)
    yield_table["selected"] = sum_by_sample(weights)
    good_per_image = (yield_table["expected_good"] / yield_table["images"]).where(
        yield_table["expected_good"] >= 1
    )
    yield_table["more_images"] = np.ceil(
        (target_count - yield_table["expected_good"]).clip(lower=0) / good_per_image
    )
    biased_features = []
    for feature in BIAS_FEATURES:
        values = nuclei[feature].to_numpy(float)
        is_finite = np.isfinite(values)
        values = np.nan_to_num(values, posinf=0, neginf=0)
        selected_moments = compute_moments(values, weights * is_finite)
        unselected_moments = compute_moments(values, (is_usable - weights) * is_finite)
        effect_size, half_width = _compute_effect_size(selected_moments, unselected_moments)
        yield_table[f"{feature}_selected"] = selected_moments.mean
        yield_table[f"{feature}_rest"] = unselected_moments.mean
        yield_table[f"{feature}_difference"] = effect_size
        yield_table[f"{feature}_low"] = effect_size - half_width
        yield_table[f"{feature}_high"] = effect_size + half_width
        is_biased = effect_size.abs() > np.maximum(half_width, _MIN_REPORTED_EFFECT_SIZE)
        biased_features.append(np.where(is_biased, feature, ""))
    return yield_table.assign(
        differs_in=[
            ", ".join(filter(None, feature_names)) for feature_names in zip(*biased_features, strict=True)
        ]
    )


def _compute_effect_size(
    selected: _Moments, unselected: _Moments
) -> tuple[pd.Series[float], pd.Series[float]]:
    """Return Cohen's d and the half-width of its 95% confidence interval, or NaN without a variance."""
    total_weight = selected.weight_sum + unselected.weight_sum
    variance = (selected.squared_deviation_sum + unselected.squared_deviation_sum) / (total_weight - 2)
    has_variance = (np.minimum(selected.weight_sum, unselected.weight_sum) >= 2) & (
        variance > 1e-12 * selected.mean**2
    )
    effect_size = (selected.mean - unselected.mean) / variance.where(has_variance) ** 0.5
    effect_variance = (
        1 / selected.weight_sum + 1 / unselected.weight_sum + effect_size**2 / (2 * total_weight)
    )
    return effect_size, _Z_95 * effect_variance**0.5


def compute_quality_curves(nuclei: pd.DataFrame) -> dict[str, Array]:
    """Return 41 evenly spaced quantiles of `quality`, in descending order, for each `sample` of `nuclei`.

    The area under a sample's curve approximates its `quality_score`.
    """
    by_sample = nuclei.groupby("sample", observed=True)["quality"]
    return {str(name): np.quantile(quality.to_numpy(), 1 - _CURVE_FRACTIONS) for name, quality in by_sample}
