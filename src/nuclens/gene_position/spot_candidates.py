"""Find and fit the blobs of one channel in one window. `spot_classification` decides which are signals."""

import math
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, FloatArray
from nuclens.gene_position.background import estimate_background
from nuclens.gene_position.gaussian_fitting import fit_components
from nuclens.gene_position.gaussians import (
    AMPLITUDE,
    PARAMETER_COUNT,
    SIGMA,
    X,
    Y,
    measure_elongations,
    render_components,
)
from nuclens.gene_position.order_statistics import compute_median, select_quantile
from nuclens.gene_position.scale_space import (
    BASE_SIGMA_PX,
    RESPONSE_PER_AMPLITUDE,
    RESPONSE_PER_NOISE,
    PyramidLevel,
    build_pyramid,
    compute_snrs,
    measure_pixel_noise,
    measure_scale_noise,
)
from nuclens.gene_position.seeds import find_blobs, repair_hot_pixels, select_scales
from nuclens.gene_position.unmixing import measure_amplitudes
from nuclens.gene_position.zones import Zones, assign_points

_MIN_DIAMETER_SIGMAS = 6
"""The minimum ratio of the nuclear diameter to a spot's sigma. A wider blob is diffuse background."""
_LOWEST_MAX_SIGMA_PX = 2.5
_MAX_SIGMA_PX = 12
_MIN_HOT_PIXEL_NOISES = 6
_MIN_RELATIVE_SIGMA = 0.5
"""With `--spot-sigma`, a blob below this fraction of that sigma is ignored."""
_SEED_THRESHOLD_FRACTION = 0.7
"""A seed needs only this fraction of the detection threshold, because the fit is more sensitive."""
_MIN_STRONG_FRACTION = 0.4
"""A blob is strong if it reaches this fraction of the maximum in its nucleus, and in a typical one."""
_MAX_CROWDED_NOISE_RATIO = 2
"""Many spots inflate the noise estimate, so a strong blob is tested against this times the pixel noise."""
_MIN_HIDDEN_FRACTION = 0.7
_FOOTPRINT_SIGMAS = 4
_MIN_CROWDED_FRACTION = 0.06
_MIN_TEXTURE_FRACTION = 0.03
"""The fractions of the nuclear area that spots, or texture, must cover to justify another pass."""


def find_candidates(
    image: FloatArray,
    zones: Zones,
    is_saturated: Array,
    *,
    min_snr: float,
    min_noise: float,
    sigma_px: float | None = None,
    is_projection: bool = False,
) -> ColumnTable:
    """Return a row for each significant Gaussian component in or near the nuclei of `zones`.

    Parameters
    ----------
    image : (rows, columns) float32 array
        The channel, or the projection of its stack.
    is_saturated : (rows, columns) bool array
        The pixels that the detector clipped.
    min_snr
        The minimum amplitude, in standard deviations.
    min_noise
        A lower bound on the standard deviation of a pixel.
    sigma_px
        The sigma of a single spot, if it is known.
    is_projection
        Whether `image` is the projection of several planes.

    Returns
    -------
    ColumnTable
        The columns `label`, `outside_px` (the distance from that nucleus, or 0 inside it), `tolerance_px`,
        `y_px`, `x_px`, `z` (NaN), `amplitude`, `fitted_sigma_px`, `integrated_intensity`, `snr`, `elongation`
        and `saturated`, sorted by label.
    """
    max_sigma_px = min(max(zones.diameter_px / _MIN_DIAMETER_SIGMAS, _LOWEST_MAX_SIGMA_PX), _MAX_SIGMA_PX)
    min_sigma_px = _MIN_RELATIVE_SIGMA * (sigma_px or 0)
    max_sigma_px = float(max(max_sigma_px, 2 * (sigma_px or 0)))
    level_count = max(math.floor(math.log2(max_sigma_px / BASE_SIGMA_PX) - 0.3), 0) + 1
    first_level = min(round(math.log2(max(min_sigma_px / BASE_SIGMA_PX, 1))), level_count - 1)

    background = estimate_background(image, zones)
    residual = image - background
    pixel_noises = measure_pixel_noise(
        residual, background, zones.sample_points, zones.sample_starts, min_noise
    )
    repair_hot_pixels(residual, _MIN_HOT_PIXEL_NOISES * pixel_noises.min(), is_projection=is_projection)
    fitter = _Fitter(
        residual,
        background,
        is_saturated,
        zones,
        pixel_noises,
        min_snr,
        max_sigma_px,
        first_level,
        level_count,
    )
    components, noises = fitter.fit_blobs()
    zone_indices, outside_px = assign_points(
        zones.indices, components[:, Y].copy(), components[:, X].copy(), zones.surrounding_px
    )
    is_kept = (zone_indices >= 0) & (components[:, SIGMA] < max_sigma_px)
    snrs = compute_snrs(components, zone_indices, noises)
    elongations = measure_elongations(residual, is_saturated, components)
    # Spots must not count as noise, but texture must. `noises` lacks every component, so those that are not
    # significant even then are restored, and the noise is measured again.
    texture = components[~is_kept | (snrs < min_snr)]
    if (
        _FOOTPRINT_SIGMAS**2 * texture[:, SIGMA] @ texture[:, SIGMA]
        > _MIN_TEXTURE_FRACTION * zones.areas_px.sum()
    ):
        render_components(residual, texture, 1.0)
        snrs = compute_snrs(components, zone_indices, fitter.analyze_residual()[1])
    is_kept &= (snrs >= min_snr) & (components[:, SIGMA] >= min_sigma_px)
    kept_rows = np.flatnonzero(is_kept & _is_in_image(components, image.shape))
    kept_rows = kept_rows[np.argsort(zone_indices[kept_rows], kind="stable")]
    components = components[kept_rows]
    rows, columns = np.rint(components[:, [Y, X]]).astype(np.int64).T
    return _tabulate_components(components) | {
        "label": zones.labels[zone_indices[kept_rows]],
        "outside_px": outside_px[kept_rows],
        "tolerance_px": np.full(len(components), zones.tolerance_px),
        "z": np.full(len(components), np.nan),
        "snr": snrs[kept_rows],
        "elongation": elongations[kept_rows],
        "saturated": is_saturated[rows, columns],
    }


def measure_points(
    image: FloatArray, zones: Zones, points: Array, min_noise: float, sigma_px: float | None
) -> ColumnTable:
    """Return the columns of `find_candidates` for the (z, y, x) `points` in or near the nuclei of `zones`.

    The points keep their position. Their amplitude is that of a Gaussian of `sigma_px` or `BASE_SIGMA_PX`.
    """
    components = np.column_stack(
        [np.zeros(len(points)), points[:, 1:], np.full(len(points), sigma_px or BASE_SIGMA_PX)]
    )
    rows = np.flatnonzero(_is_in_image(components, image.shape))
    zone_indices, outside_px = assign_points(
        zones.indices, components[rows, Y], components[rows, X], zones.surrounding_px
    )
    is_assigned = zone_indices >= 0
    rows = rows[is_assigned]
    components = components[rows]
    table = _tabulate_components(components) | {"z": np.zeros(len(rows))}
    components[:, AMPLITUDE] = measure_amplitudes(image[None], table)
    noises = measure_pixel_noise(image, image, zones.sample_points, zones.sample_starts, min_noise)
    return _tabulate_components(components) | {
        "label": zones.labels[zone_indices[is_assigned]],
        "outside_px": outside_px[is_assigned],
        "tolerance_px": np.full(len(rows), zones.tolerance_px),
        "z": points[rows, 0],
        "snr": compute_snrs(components, zone_indices[is_assigned], noises[:, None].copy()),
        "elongation": np.zeros(len(rows)),
        "saturated": np.zeros(len(rows), bool),
    }


@dataclass(frozen=True)
class _Fitter:
    """Fits components to the blobs in `residual`, and subtracts them from it in place."""

    residual: FloatArray
    background: FloatArray
    is_saturated: Array
    zones: Zones
    pixel_noises: Array
    min_snr: float
    max_sigma_px: float
    first_level: int
    level_count: int

    def analyze_residual(self) -> tuple[list[PyramidLevel], Array]:
        """Return the pyramid of `residual`, and its `measure_scale_noise`."""
        pyramid = build_pyramid(self.residual, self.level_count)
        return pyramid, measure_scale_noise(pyramid, self.zones, self.pixel_noises)

    def fit_blobs(self) -> tuple[Array, Array]:
        """Return the fitted components, and the noise of each nucleus and level without them."""
        pyramid, noises = self.analyze_residual()
        levels = pyramid[self.first_level :]
        response_per_noise = (
            _SEED_THRESHOLD_FRACTION
            * self.min_snr
            * RESPONSE_PER_NOISE
            / np.array([level.scale for level in levels])
        )
        thresholds = response_per_noise * noises[:, self.first_level :]
        crowded_thresholds = np.minimum(
            thresholds, response_per_noise * _MAX_CROWDED_NOISE_RATIO * self.pixel_noises[:, None]
        )
        blobs, zone_indices, level_indices = find_blobs(
            levels, self.background, self.zones, crowded_thresholds
        )
        responses = RESPONSE_PER_AMPLITUDE * blobs[:, AMPLITUDE]
        max_responses = np.zeros(len(noises))
        np.maximum.at(max_responses, zone_indices, responses)
        strong_responses = _MIN_STRONG_FRACTION * np.maximum(
            max_responses, select_quantile(max_responses.copy(), 0.6)
        )
        is_strong = responses > strong_responses[zone_indices]
        rows = np.flatnonzero(is_strong | (responses > thresholds[zone_indices, level_indices]))
        rows = rows[select_scales(blobs[rows])]
        components = self._fit_seeds(
            np.empty((0, PARAMETER_COUNT)), blobs[rows], zone_indices[rows], is_strong[rows]
        )
        pyramid, residual_noises = self.analyze_residual()

        # Between close neighbors a spot lacks prominence, until they have been subtracted.
        strong_counts = np.bincount(zone_indices[rows], is_strong[rows], len(noises))
        is_crowded = (
            strong_counts * _FOOTPRINT_SIGMAS**2 * compute_median(blobs[rows, SIGMA]) ** 2
            > _MIN_CROWDED_FRACTION * self.zones.areas_px
        )
        is_crowded &= strong_counts > 1
        if not is_crowded.any():
            return components, residual_noises
        thresholds = response_per_noise * residual_noises[:, self.first_level :]
        thresholds = np.maximum(
            thresholds, np.where(is_crowded, _MIN_HIDDEN_FRACTION * strong_responses, np.inf)[:, None]
        )
        blobs, zone_indices, _ = find_blobs(
            pyramid[self.first_level :], self.background, self.zones, thresholds
        )
        if not len(blobs):
            return components, residual_noises
        is_selected = select_scales(blobs)
        components = self._fit_seeds(
            components, blobs[is_selected], zone_indices[is_selected], is_selected[is_selected]
        )
        return components, self.analyze_residual()[1]

    def _fit_seeds(self, fitted: Array, seeds: Array, zone_indices: Array, is_strong: Array) -> Array:
        split_noises = np.where(is_strong, self.pixel_noises[zone_indices], np.inf)
        return fit_components(
            self.residual, self.is_saturated, fitted, seeds, split_noises, self.min_snr, self.max_sigma_px
        )


def _is_in_image(components: Array, shape: tuple[int, ...]) -> Array:
    centers = components[:, Y : X + 1]
    return np.asarray(((centers > -0.5) & (centers < np.subtract(shape, 0.5))).all(1))


def _tabulate_components(components: Array) -> ColumnTable:
    amplitudes, y_px, x_px, sigmas_px = components.T.copy()
    return {
        "y_px": y_px,
        "x_px": x_px,
        "amplitude": amplitudes,
        "fitted_sigma_px": sigmas_px,
        "integrated_intensity": 2 * np.pi * amplitudes * sigmas_px**2,
    }
