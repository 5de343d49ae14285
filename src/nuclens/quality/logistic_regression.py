"""Fit a ranker by maximum a posteriori logistic regression on soft targets."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit

from nuclens.core.array_types import Array, ColumnTable
from nuclens.quality.ranker import Ranker, Term

_KNOTS = {
    "network_iou": (0, 0.4, 0.55, 0.7, 0.85, 1),
    "relative_size": (-2, -0.5, 0, 1.5),
    "on_border": (0, 1),
}
"""These features are modeled as piecewise linear, with one term between each pair of adjacent knots."""
_CLIPPING_QUANTILES = (0.002, 0.998)
"""Other features have one term, clipped to these quantiles so that the ranker does not extrapolate."""
_MIN_TERM_STD = 1e-6

# Standard deviations of the normal prior. Weights are in log odds per standard deviation of their term.
_WEIGHT_UPDATE_STD = 0.12
_INITIAL_WEIGHT_STD = 0.5
_PRIOR_SCALE_STD = 0.4
_INTERCEPT_STD = 2.0


def fit_logistic_ranker(
    features: ColumnTable | pd.DataFrame,
    targets: Array,
    feature_names: Sequence[str],
    *,
    prior: Ranker | None = None,
    weights: Array | None = None,
) -> Ranker:
    """Fit a logistic regression with a normal prior that is centered on an existing ranker.

    With few `targets` the result stays close to `prior`, and with many the likelihood dominates.
    scikit-learn does not support a prior with a nonzero mean.

    Parameters
    ----------
    features
        One row per nucleus, with the columns `feature_names` and all features of `prior`.
    targets : (nuclei,) float array
        Values in [0, 1].
    feature_names
        The features to fit, in addition to `prior.features`.
    prior
        The mean of the prior. If None, the prior is wider and is centered on zero weights.
    weights : (nuclei,) float array, optional
        The weight of each nucleus in the likelihood. The default is 1.

    Returns
    -------
    Ranker
        The fitted model, without metadata. Terms with a weight of zero are omitted.
    """
    terms = list(prior.terms) if prior else []
    for feature_name in feature_names:
        if not (prior and feature_name in prior.features):
            terms += _create_terms(features, feature_name)
    term_values = np.stack([term.clip_feature(features) for term in terms], axis=1)
    term_means = term_values.mean(0)
    term_stds = term_values.std(0)
    # The columns are scaled so that every coefficient has a standard normal prior.
    term_scales = np.divide(1, term_stds, out=np.zeros(len(terms)), where=term_stds > _MIN_TERM_STD)
    term_scales *= _WEIGHT_UPDATE_STD if prior else _INITIAL_WEIGHT_STD
    prior_log_odds = prior.predict_log_odds(features) if prior else np.zeros(len(targets))
    design_matrix = np.column_stack(
        [
            np.full(len(term_values), _INTERCEPT_STD),
            _PRIOR_SCALE_STD * prior_log_odds,
            (term_values - term_means) * term_scales,
        ]
    )
    if weights is None:
        weights = np.ones(len(targets))
    intercept_coefficient, scale_coefficient, *term_coefficients = _maximize_posterior(
        design_matrix, prior_log_odds, targets, weights
    )
    prior_scale = 1 + _PRIOR_SCALE_STD * scale_coefficient
    weight_updates = np.array(term_coefficients) * term_scales
    prior_intercept = prior.intercept if prior else 0
    intercept = (
        prior_scale * prior_intercept + _INTERCEPT_STD * intercept_coefficient - weight_updates @ term_means
    )
    fitted_terms = (
        replace(term, weight=float(prior_scale * term.weight + update))
        for term, update in zip(terms, weight_updates, strict=True)
    )
    return Ranker(float(intercept), tuple(term for term in fitted_terms if term.weight))


def _create_terms(features: ColumnTable | pd.DataFrame, feature_name: str) -> list[Term]:
    knots = _KNOTS.get(feature_name) or np.quantile(
        np.asarray(features[feature_name], float), _CLIPPING_QUANTILES
    )
    return [
        Term(feature_name, float(lower_knot), float(upper_knot)) for lower_knot, upper_knot in pairwise(knots)
    ]


def _maximize_posterior(design_matrix: Array, offsets: Array, targets: Array, weights: Array) -> Array:
    """Return the maximum a posteriori coefficients under a standard normal prior."""

    def compute_loss_and_gradient(coefficients: Array) -> tuple[float, Array]:
        log_odds = offsets + design_matrix @ coefficients
        loss = weights @ (np.logaddexp(0, log_odds) - targets * log_odds) + coefficients @ coefficients / 2
        return float(loss), design_matrix.T @ (weights * (expit(log_odds) - targets)) + coefficients

    def compute_hessian(coefficients: Array) -> Array:
        probabilities = expit(offsets + design_matrix @ coefficients)
        variances = weights * probabilities * (1 - probabilities)
        return np.asarray((design_matrix.T * variances) @ design_matrix + np.eye(len(coefficients)))

    initial_coefficients = np.zeros(design_matrix.shape[1])
    optimization_result = minimize(
        compute_loss_and_gradient, initial_coefficients, method="trust-exact", jac=True, hess=compute_hessian
    )
    return np.asarray(optimization_result.x)
