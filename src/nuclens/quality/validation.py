"""Cross-validate a ranker that is fitted to graded nuclei, holding out entire subjects."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, partial
from itertools import combinations, islice
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import select_rows, to_column_table
from nuclens.quality.grades import FitTarget, aggregate_grades
from nuclens.quality.logistic_regression import fit_logistic_ranker
from nuclens.quality.metrics import (
    average_fold_roc_curves,
    bin_probabilities,
    compute_roc_curve,
    measure_calibration_error,
    measure_fold_roc_auc,
    measure_roc_auc,
)
from nuclens.quality.ranker import Ranker
from nuclens.quality.verdict import ErrorComparison, Verdict

FITTED_MODEL_NAME = "logistic regression"
BASELINE_MODEL_NAME = "the run's ranker, unchanged"
_MAX_VALIDATION_ROWS = 20_000
_MAX_COMPARISON_ROWS = 4_000
_MAX_FOLD_COUNT = 100
_REDUCED_FOLD_COUNT = 5
_MIN_MEAN_FOLD_SIZE = 10
"""Subjects are grouped into folds of about this many nuclei, because the ROC area needs pairs in a fold."""
_LEARNING_CURVE_SIZES = [2**power for power in range(3, 11)]
_LEARNING_CURVE_REPEATS = 20
_MAX_TRAIN_FRACTION = 0.85
_MAX_REVIEWER_SUBSETS = 6

type _FitPredict = Callable[[Array, Array], Array]
"""A function of `(train_rows, test_rows)` that fits a model and returns the scores of `test_rows`."""


class HoldoutUnit(StrEnum):
    """The part of the data that each fold holds out. The values are phrases for reports."""

    SUBJECT = "one subject"
    SUBJECT_GROUP = "a group of subjects"
    RANDOM_NUCLEI = "a random fifth of the only subject's nuclei"


@dataclass(frozen=True)
class GradedDataset:
    """Graded nuclei, and the parameters for fitting a ranker to them.

    Attributes
    ----------
    features
        One row per nucleus, with the columns `feature_names`, its `subject` and its current `quality`.
    grades
        One row per nucleus and one column per reviewer. See `aggregate_grades`.
    feature_names, prior
        See `fit_logistic_ranker`.
    target
        How the grades of several reviewers are combined.
    """

    features: pd.DataFrame
    grades: pd.DataFrame
    feature_names: Sequence[str]
    prior: Ranker | None
    target: FitTarget = "good"

    @cached_property
    def _feature_columns(self) -> ColumnTable:
        return to_column_table(self.features[list(self.feature_names)])

    def fit_ranker(
        self, rows: Array | slice = slice(None), reviewers: Sequence[str] | None = None
    ) -> Ranker | None:
        """Fit a ranker to the grades of `rows` by `reviewers` (default: all), or return None if ungraded."""
        targets = aggregate_grades(self.grades.iloc[rows][list(reviewers or self.grades)], self.target)
        is_graded = ~np.isnan(targets)
        if not is_graded.any():
            return None
        features = select_rows(select_rows(self._feature_columns, rows), is_graded)
        return fit_logistic_ranker(features, targets[is_graded], self.feature_names, prior=self.prior)

    def fit_predict(
        self, train_rows: Array, test_rows: Array, reviewers: Sequence[str] | None = None
    ) -> Array:
        """Fit to `train_rows`, and return the quality of `test_rows`, or NaN if no training row is graded."""
        ranker = self.fit_ranker(train_rows, reviewers)
        if ranker is None:
            return np.full(len(test_rows), np.nan)
        return ranker.predict_quality(select_rows(self._feature_columns, test_rows))

    def sample_rows(self, max_row_count: int) -> Self:
        """Return a reproducible random subset of at most `max_row_count` nuclei, in their original order."""
        row_indices = np.sort(np.random.default_rng(0).permutation(len(self.grades))[:max_row_count])
        return replace(self, features=self.features.iloc[row_indices], grades=self.grades.iloc[row_indices])


@dataclass(frozen=True)
class RankerValidation:
    """The cross-validation results of a fitted ranker. docs/quality.md describes the procedure.

    Attributes
    ----------
    holdout_unit
        The part of the data that each fold holds out.
    roc_area, calibration_error
        The metrics of the fitted ranker on held-out nuclei. The ROC area compares nuclei of the same fold,
        and is NaN if no fold has both classes.
    roc_area_before, calibration_error_before
        The same metrics for the run's current ranker.
    squared_errors
        The figures from which `gained` and `conclusion` follow.
    subjects
        The number of nuclei, the fraction of good grades and the ROC area of each subject.
    subject_roc_curves, mean_roc_curves
        False and true positive rates, by subject and by model name respectively.
    calibration
        The result of `bin_probabilities`, by model name.
    reviewers
        Each reviewer's agreement with the others, and the ranker's ROC area on the same nuclei.
    reviewer_subsets, learning_curve
        The ROC areas of fits to subsets of the reviewers and of the nuclei, by subset size.
    feature_importance
        The impurity-based importances of a random forest, in descending order.
    learners
        The ROC areas of logistic regression, a random forest and a linear SVM on the same folds.
    """

    holdout_unit: HoldoutUnit
    roc_area: float
    roc_area_before: float
    calibration_error: float
    calibration_error_before: float
    squared_errors: ErrorComparison
    subjects: pd.DataFrame
    subject_roc_curves: dict[str, tuple[Array, Array]]
    mean_roc_curves: dict[str, tuple[Array, Array]]
    calibration: dict[str, pd.DataFrame]
    reviewers: pd.DataFrame
    reviewer_subsets: pd.DataFrame
    learning_curve: pd.DataFrame
    feature_importance: pd.Series[float]
    learners: pd.DataFrame

    @property
    def gained(self) -> bool:
        """Whether the fitted ranker is significantly better than the run's current ranker."""
        return self.squared_errors.verdict is Verdict.BETTER

    @property
    def conclusion(self) -> str:
        """The recommendation that is shown to the user."""
        return self.squared_errors.conclusion


def validate_ranker(dataset: GradedDataset) -> RankerValidation:
    """Cross-validate a ranker that is fitted to `dataset`, and compare it with the run's current ranker.

    The metrics use a sample of up to 20,000 nuclei. The comparisons of reviewer subsets, training set sizes
    and model types use up to 4,000.
    """
    # Use one thread, because synchronization would dominate the run time for these small matrices.
    with threadpool_limits(1):
        return _compute_validation(
            dataset.sample_rows(_MAX_VALIDATION_ROWS), dataset.sample_rows(_MAX_COMPARISON_ROWS)
        )


class HeldOutPredictions(NamedTuple):
    """The fold and the held-out quality of each nucleus, and the errors that decide the verdict."""

    folds: Array
    quality: Array
    squared_errors: ErrorComparison


def predict_held_out(dataset: GradedDataset) -> HeldOutPredictions:
    """Predict the grades of each fold from the other folds, and compare the errors with the run's ranker."""
    good_fractions = aggregate_grades(dataset.grades)
    max_fold_count = min(
        max(len(good_fractions) // _MIN_MEAN_FOLD_SIZE, _REDUCED_FOLD_COUNT), _MAX_FOLD_COUNT
    )
    folds = _assign_folds(dataset.features["subject"].to_numpy(), max_fold_count)
    fitted_scores = _predict_out_of_fold(dataset.fit_predict, folds)
    constant_scores = _predict_out_of_fold(
        lambda train_rows, test_rows: np.full(len(test_rows), good_fractions[train_rows].mean()), folds
    )
    squared_errors = ErrorComparison.from_predictions(
        good_fractions, fitted_scores, dataset.features["quality"].to_numpy(), constant_scores
    )
    return HeldOutPredictions(folds, fitted_scores, squared_errors)


def _compute_validation(dataset: GradedDataset, comparison_dataset: GradedDataset) -> RankerValidation:
    good_fractions = aggregate_grades(dataset.grades)
    subjects = dataset.features["subject"].to_numpy()
    folds, fitted_scores, squared_errors = predict_held_out(dataset)
    baseline_scores = dataset.features["quality"].to_numpy()
    scores_by_model = {FITTED_MODEL_NAME: fitted_scores, BASELINE_MODEL_NAME: baseline_scores}
    subject_masks = {subject: subjects == subject for subject in pd.unique(subjects)}
    subject_rows = [
        (
            subject,
            mask.sum(),
            good_fractions[mask].mean(),
            measure_roc_auc(fitted_scores[mask], good_fractions[mask]),
        )
        for subject, mask in subject_masks.items()
    ]
    return RankerValidation(
        holdout_unit=_get_holdout_unit(len(subject_masks), len(np.unique(folds))),
        roc_area=measure_fold_roc_auc(fitted_scores, good_fractions, folds),
        roc_area_before=measure_fold_roc_auc(baseline_scores, good_fractions, folds),
        calibration_error=measure_calibration_error(fitted_scores, good_fractions),
        calibration_error_before=measure_calibration_error(baseline_scores, good_fractions),
        squared_errors=squared_errors,
        subjects=pd.DataFrame(subject_rows, columns=["subject", "nuclei", "good", "roc_area"]),
        subject_roc_curves={
            subject: curve
            for subject, mask in subject_masks.items()
            if (curve := compute_roc_curve(fitted_scores[mask], good_fractions[mask]))
        },
        mean_roc_curves={
            name: curve
            for name, scores in scores_by_model.items()
            if (curve := average_fold_roc_curves(scores, good_fractions, folds))
        },
        calibration={
            name: bin_probabilities(scores, good_fractions) for name, scores in scores_by_model.items()
        },
        reviewers=pd.DataFrame(_compare_reviewers(dataset.grades, fitted_scores, folds)),
        reviewer_subsets=pd.DataFrame(
            _evaluate_reviewer_subsets(comparison_dataset), columns=["reviewers", "roc_area"]
        ),
        learning_curve=pd.DataFrame(
            _compute_learning_curve(comparison_dataset), columns=["grades", "roc_area"]
        ),
        feature_importance=_compute_feature_importance(comparison_dataset),
        learners=pd.DataFrame(_compare_models(comparison_dataset), columns=["learner", "roc_area"]),
    )


def _get_holdout_unit(subject_count: int, fold_count: int) -> HoldoutUnit:
    if subject_count <= 1:
        return HoldoutUnit.RANDOM_NUCLEI
    return HoldoutUnit.SUBJECT if subject_count == fold_count else HoldoutUnit.SUBJECT_GROUP


def _assign_folds(subjects: Array, max_fold_count: int) -> Array:
    """Return the fold of each nucleus. A subject is in one fold, but a single subject is split at random."""
    subject_codes, unique_subjects = pd.factorize(subjects)
    if len(unique_subjects) > 1:
        return subject_codes % max_fold_count
    return np.random.default_rng(0).permutation(len(subjects)) % _REDUCED_FOLD_COUNT


def _predict_out_of_fold(fit_predict: _FitPredict, folds: Array) -> Array:
    """Score each nucleus with a model that was fitted without its fold."""
    scores = np.empty(len(folds))
    for fold in np.unique(folds):
        scores[folds == fold] = fit_predict(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold))
    return scores


def _cross_validate_roc_area(dataset: GradedDataset, fit_predict: _FitPredict) -> float:
    folds = _assign_folds(dataset.features["subject"].to_numpy(), _REDUCED_FOLD_COUNT)
    scores = _predict_out_of_fold(fit_predict, folds)
    is_scored = ~np.isnan(scores)
    good_fractions = aggregate_grades(dataset.grades)
    return measure_fold_roc_auc(scores[is_scored], good_fractions[is_scored], folds[is_scored])


def _compare_reviewers(grades: pd.DataFrame, scores: Array, folds: Array) -> Iterator[dict[str, object]]:
    """Evaluate each reviewer, and the ranker's `scores`, against the grades of the other reviewers."""
    for reviewer in grades:
        reviewer_grades = grades[reviewer].to_numpy()
        other_grades = grades.drop(columns=reviewer)
        good_fractions = aggregate_grades(other_grades)
        is_shared = ~np.isnan(reviewer_grades + good_fractions)
        shared_rows = (good_fractions[is_shared], folds[is_shared])
        agreement_count = (other_grades.to_numpy() == reviewer_grades[:, None]).sum()
        comparison_count = other_grades[is_shared].count().sum()
        yield {
            "reviewer": reviewer,
            "nuclei": grades[reviewer].count(),
            "shared": is_shared.sum(),
            "same_grade": agreement_count / comparison_count if comparison_count else np.nan,
            "roc_area": measure_fold_roc_auc(reviewer_grades[is_shared], *shared_rows),
            "ranker_roc_area": measure_fold_roc_auc(scores[is_shared], *shared_rows),
        }


def _evaluate_reviewer_subsets(dataset: GradedDataset) -> Iterator[tuple[int, float]]:
    """Yield the size and the ROC area of fits to subsets of the reviewers, evaluated on all grades."""
    reviewers = list(dataset.grades.columns)
    if len(reviewers) < 2:
        return
    for subset_size in range(1, len(reviewers) + 1):
        for subset in islice(combinations(reviewers, subset_size), _MAX_REVIEWER_SUBSETS):
            yield (
                subset_size,
                _cross_validate_roc_area(dataset, partial(dataset.fit_predict, reviewers=subset)),
            )


def _compute_learning_curve(dataset: GradedDataset) -> Iterator[tuple[int, float]]:
    """Yield the size and the ROC area of fits to random subsets of the nuclei, evaluated on held-out rows."""
    rng = np.random.default_rng(0)
    good_fractions = aggregate_grades(dataset.grades)
    folds = _assign_folds(dataset.features["subject"].to_numpy(), _REDUCED_FOLD_COUNT)
    for train_size in _LEARNING_CURVE_SIZES:
        if train_size > _MAX_TRAIN_FRACTION * len(good_fractions):
            break
        for _ in range(_LEARNING_CURVE_REPEATS):
            train_rows, test_rows = np.split(rng.permutation(len(good_fractions)), [train_size])
            scores = dataset.fit_predict(train_rows, test_rows)
            yield train_size, measure_fold_roc_auc(scores, good_fractions[test_rows], folds[test_rows])


def _compare_models(dataset: GradedDataset) -> Iterator[tuple[str, float]]:
    """Yield the name and the cross-validated ROC area of each model type."""
    features, targets = _get_training_arrays(dataset)

    def fit_predict_forest(train_rows: Array, test_rows: Array) -> Array:
        model = _create_random_forest().fit(features[train_rows], targets[train_rows])
        return np.asarray(model.predict(features[test_rows]))

    def fit_predict_svm(train_rows: Array, test_rows: Array) -> Array:
        classes = targets[train_rows] >= 0.5
        if classes.all() or not classes.any():
            return np.full(len(test_rows), np.nan)
        model = make_pipeline(StandardScaler(), LinearSVC(C=0.1, dual=False)).fit(
            features[train_rows], classes
        )
        return np.asarray(model.decision_function(features[test_rows]))

    yield FITTED_MODEL_NAME, _cross_validate_roc_area(dataset, dataset.fit_predict)
    yield "random forest", _cross_validate_roc_area(dataset, fit_predict_forest)
    yield "linear SVM", _cross_validate_roc_area(dataset, fit_predict_svm)


def _compute_feature_importance(dataset: GradedDataset) -> pd.Series[float]:
    forest = _create_random_forest().fit(*_get_training_arrays(dataset))
    return pd.Series(forest.feature_importances_, list(dataset.feature_names)).sort_values(ascending=False)


def _get_training_arrays(dataset: GradedDataset) -> tuple[Array, Array]:
    """Return the feature matrix and the targets for a scikit-learn estimator."""
    features = dataset.features[list(dataset.feature_names)].to_numpy(float)
    return features, aggregate_grades(dataset.grades, dataset.target)


def _create_random_forest() -> RandomForestRegressor:
    return RandomForestRegressor(n_estimators=60, min_samples_leaf=3, max_features="sqrt", random_state=0)
