"""Estimate how far the staining and imaging of a sample can move its mean radial position.

A comparison is undecided if the difference of these biases between its two sides could explain the shift.
Only differences count, so an artifact that both sides share blocks no verdict.
"""

from collections.abc import Mapping
from enum import StrEnum

import numpy as np
import pandas as pd


class TechnicalCause(StrEnum):
    """A source of bias. Its value names it in the `note` column."""

    SATURATION = "saturation of the nuclear stain"
    FOCUS = "focus of the nuclear stain, relative to nuclear size"
    OUTLINE_OFFSET = "distance between the outlines and the edge of the nuclear stain"
    OUTLINE_QUALITY = "quality of the outlines"
    SENSITIVITY = "loss of spots at some radial positions"
    COPY_NUMBER = "number of spots per nucleus, which may be non-specific"
    DIM_SPOTS = "dim spots, which may be non-specific"
    COINCIDENT_SPOTS = "spots that show in every probe's channel"
    EXTERIOR_SPOTS = "autofluorescent spots around the nuclei"


_UNSIGNED_CAUSES = [TechnicalCause.SATURATION, TechnicalCause.FOCUS, TechnicalCause.OUTLINE_OFFSET]
"""The causes whose bias may have either sign. The others have a known direction."""

_UNIFORM_CEDT = 0.5
_SATURATION_EDGE_WIDTHS = 1.5
"""The displacement of the edge in fully saturated nuclei, in edge widths."""
_FOCUS_EDGE_WIDTHS = 0.4
"""The uncertainty of the edge's position, in edge widths."""
_OFFSET_UNCERTAINTY = 0.3
"""The relative uncertainty of the correction from the outlines to the edge. Imported outlines have none."""
_DEFAULT_EDGE_WIDTH_PX = 2
_MISPLACED_FRACTION = 0.5
"""The fraction of a bad outline's spots whose radial position is effectively random."""
_OUTLINE_ERROR_PX = 0.7
"""The mean width of exterior that an outline encloses by mistake."""
_MIN_EXPLAINED_FRACTION = 0.2
"""A bias below this fraction of a shift cannot explain it, however narrowly the shift is significant."""


def estimate_biases(conditions: pd.DataFrame, reference_samples: pd.Index[str]) -> pd.DataFrame:
    """Return the bias of each sample's mean `cedt`, with one column per `TechnicalCause`.

    Parameters
    ----------
    conditions
        The rows of signals.csv for one probe, indexed by sample.
    reference_samples
        The samples that give the gene's position and copy number under the null hypothesis.
    """
    reference = conditions[conditions.index.isin(reference_samples)]
    null_cedt = reference["mean_cedt"].mean()
    copies = conditions["min_mean_copies"].where(conditions["min_mean_copies"] > 0)
    # Moving the outline of a disc outward by one pixel lowers each cedt by the fraction 2 / radius.
    cedt_per_px = 2 * null_cedt / conditions["radius_px"]
    edge_bias = cedt_per_px * conditions["edge_width_px"].fillna(_DEFAULT_EDGE_WIDTH_PX)
    # A spot at a random position pulls the mean toward that of the uniform distribution.
    random_spot_bias = _UNIFORM_CEDT - null_cedt
    enclosed_exterior_spots = conditions["exterior_spots"] * 2 * _OUTLINE_ERROR_PX / conditions["radius_px"]
    biases = {
        TechnicalCause.SATURATION: _SATURATION_EDGE_WIDTHS
        * edge_bias
        * conditions["nuclear_saturation"] ** 1.5,
        TechnicalCause.FOCUS: _FOCUS_EDGE_WIDTHS * edge_bias,
        TechnicalCause.OUTLINE_OFFSET: cedt_per_px
        * (conditions["edge_offset_px"] - (1 - _OFFSET_UNCERTAINTY) * conditions["outline_offset_px"]),
        TechnicalCause.OUTLINE_QUALITY: _MISPLACED_FRACTION
        * (1 - conditions["mean_quality"])
        * random_spot_bias,
        TechnicalCause.SENSITIVITY: conditions["planted_bias"],
        TechnicalCause.COPY_NUMBER: (1 - reference["min_mean_copies"].mean() / copies).clip(-1)
        * random_spot_bias,
        TechnicalCause.DIM_SPOTS: conditions["dim_spot_bias"],
        TechnicalCause.COINCIDENT_SPOTS: conditions["coincident_spot_bias"],
        TechnicalCause.EXTERIOR_SPOTS: (enclosed_exterior_spots / copies).clip(upper=1) * (1 - null_cedt),
    }
    return pd.DataFrame(biases).fillna(0)


def explain_shift(shift: float, bias_differences: Mapping[str, float]) -> tuple[float, TechnicalCause]:
    """Return the size of a shift in the direction of `shift` that biases can cause, and its main cause.

    `bias_differences` holds the tested side's bias minus the reference's, by `TechnicalCause`.
    """
    is_unsigned = np.array([cause in _UNSIGNED_CAUSES for cause in bias_differences])
    differences = np.array(list(bias_differences.values()))
    contributions = np.where(is_unsigned, np.abs(differences), np.copysign(1, shift) * differences)
    total = contributions[is_unsigned].sum() + max(contributions[~is_unsigned].sum(), 0)
    return float(total), TechnicalCause(list(bias_differences)[contributions.argmax()])


def is_explained(comparisons: pd.DataFrame) -> pd.Series[bool]:
    """Return which rows have a `technical_shift` that is material, and reaches their confidence interval."""
    near_bound = np.minimum(comparisons["shift_low"].abs(), comparisons["shift_high"].abs())
    min_shift = np.maximum(near_bound, _MIN_EXPLAINED_FRACTION * comparisons["shift"].abs())
    return comparisons["technical_shift"] >= min_shift
