"""Discrimination and calibration metrics for a ranker.

All inputs have one element per nucleus. `good_fractions` is the fraction of its grades that are good.
"""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from nuclens.core.array_types import Array

_BIN_COUNT = 10
_CURVE_POINT_COUNT = 201


def compute_roc_curve(scores: Array, good_fractions: Array) -> tuple[Array, Array] | None:
    """Return the false positive rates and the true positive rates, or None if there is only one class."""
    if not 0 < good_fractions.sum() < len(good_fractions):
        return None
    # Each nucleus appears once in each class, weighted by the fraction of its grades in that class.
    classes = np.repeat([1, 0], len(good_fractions))
    weights = np.concatenate([good_fractions, 1 - good_fractions])
    false_positive_rates, true_positive_rates, _ = roc_curve(
        classes, np.tile(scores, 2), sample_weight=weights
    )
    return false_positive_rates, true_positive_rates


def measure_roc_auc(scores: Array, good_fractions: Array) -> float:
    """Return the area under the ROC curve, or NaN if there is only one class."""
    curve = compute_roc_curve(scores, good_fractions)
    if curve is None:
        return np.nan
    false_positive_rates, true_positive_rates = curve
    return float(np.trapezoid(true_positive_rates, false_positive_rates))


def measure_fold_roc_auc(scores: Array, good_fractions: Array, folds: Array) -> float:
    """Return the ROC area over pairs of nuclei in the same fold, or NaN if no fold has both classes.

    Scores of different folds are not comparable. Holding out a fold with many good grades lowers the fitted
    intercept, so pooling the folds biases the area downward.
    """
    fold_masks, pair_counts = _list_two_class_folds(good_fractions, folds)
    if not fold_masks:
        return np.nan
    areas = [measure_roc_auc(scores[mask], good_fractions[mask]) for mask in fold_masks]
    return float(np.average(areas, weights=pair_counts))


def average_fold_roc_curves(scores: Array, good_fractions: Array, folds: Array) -> tuple[Array, Array] | None:
    """Return the folds' mean ROC curve, whose area is `measure_fold_roc_auc`, or None if that is NaN."""
    fold_masks, pair_counts = _list_two_class_folds(good_fractions, folds)
    if not fold_masks:
        return None
    false_positive_rates = np.linspace(0, 1, _CURVE_POINT_COUNT)
    curves = filter(None, (compute_roc_curve(scores[mask], good_fractions[mask]) for mask in fold_masks))
    true_positive_rates = [np.interp(false_positive_rates, *curve) for curve in curves]
    return false_positive_rates, np.average(true_positive_rates, axis=0, weights=pair_counts)


def _list_two_class_folds(good_fractions: Array, folds: Array) -> tuple[list[Array], list[float]]:
    """Return the row mask of each fold that has both classes, and its number of good and not good pairs."""
    fold_masks = [folds == fold for fold in np.unique(folds)]
    fold_masks = [mask for mask in fold_masks if 0 < good_fractions[mask].sum() < mask.sum()]
    return fold_masks, [good_fractions[mask].sum() * (1 - good_fractions[mask]).sum() for mask in fold_masks]


def bin_probabilities(quality: Array, good_fractions: Array) -> pd.DataFrame:
    """Return the mean `quality`, mean `good` fraction and `nuclei` count in 10 equal-width quality bins."""
    bin_indices = np.minimum(quality * _BIN_COUNT // 1, _BIN_COUNT - 1)
    by_bin = pd.DataFrame({"quality": quality, "good": good_fractions}).groupby(bin_indices)
    return by_bin.mean().assign(nuclei=by_bin.size())


def measure_calibration_error(quality: Array, good_fractions: Array) -> float:
    """Return the expected calibration error over the bins of `bin_probabilities`."""
    bins = bin_probabilities(quality, good_fractions)
    return float(np.average((bins["quality"] - bins["good"]).abs(), weights=bins["nuclei"]))
