"""Detection of similarly named files that are channels or planes of one field, from a sample of their pixels.

Names alone cannot tell `p1_ileum, p1_caecum`, which are two fields, from `f1_Sox2, f1_Nanog`, which are two
channels of one. Channels either correlate, or some of them do not look like a nuclear stain.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from enum import StrEnum
from functools import cached_property, lru_cache
from itertools import combinations
from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.images.channels import find_nuclear_channels
from nuclens.images.edge_curvature import compute_edge_balance, remove_noise
from nuclens.images.field_correlation import (
    compute_structure_spectrum,
    find_correlation_peak,
    read_central_crop,
)
from nuclens.images.file_groups import FileGroup, RastersByPath, get_plane_shape
from nuclens.images.label_image_detection import is_mask
from nuclens.images.name_families import FamilyMember, NameLayout, list_name_layouts
from nuclens.io.planes import Channel, RasterPlane
from nuclens.io.readers.raster import Raster

_MIN_SIDE_PX = 32
_MIN_CONCLUSIVE_SIDE_PX = 128
"""A smaller image has so few nuclei that most channels of one field do not correlate significantly."""
_MAX_SAMPLED_FILES = 5
_MAX_SAMPLED_FAMILIES = 6
_MAX_OFFSET_PX = 12
_MIN_COEFFICIENT = 0.15
_MIN_SIGNIFICANCE = 8.0
_MAX_ALIGNED_OFFSET_PX = 1
_MIN_ALIGNED_SIGNIFICANCE = 5.0
"""Fewer offsets give fewer chance peaks, so aligned images need a lower significance."""
_MIN_COPY_COEFFICIENT = 0.9999
_MIN_NUCLEAR_ROUNDNESS = 0.12
_MIN_ROUNDNESS_DIFFERENCE = 0.15


class Evidence(StrEnum):
    """The reason why files are not treated as separate images. The value is a part of the error message."""

    CHANNEL_NAMES = "similarly named files have different channel names"
    CORRELATION = "similarly named files show the same field"
    APPEARANCE = "similarly named files have the same size and do not all show nuclei"
    SMALL_SIZE = "similarly named files have the same size and are too small to be compared"


class FieldSample:
    """The central crop of an image, and the statistics that are compared between images."""

    def __init__(self, pixels: Array) -> None:
        self.pixels = pixels

    @cached_property
    def spectrum(self) -> Array:
        """The result of `compute_structure_spectrum`."""
        return compute_structure_spectrum(self.pixels)

    @cached_property
    def roundness(self) -> float:
        """The excess of edges that curve around bright objects. It is near 0 for spots and fibers."""
        levels = self.pixels.clip(*np.quantile(self.pixels, [0.01, 0.999])).astype(np.float64)
        smoothed = remove_noise(levels / (np.abs(levels).max() or 1))
        return -min(
            compute_edge_balance(image).arcs for image in (smoothed, remove_noise(smoothed[::2, ::2]))
        )


type _SampledFamily = list[FieldSample | None]


def find_same_field_groups(
    groups: Sequence[FileGroup], rasters_by_path: RastersByPath
) -> Iterator[tuple[FamilyMember, Evidence]]:
    """Yield each of the `groups` that is probably a part of the same image as others, at most once.

    A bounded sample of each `NameLayout` decides for all its families, so the reads do not grow with the
    number of fields.
    """

    def get_raster(path: Path) -> Raster:
        rasters = rasters_by_path[path]
        assert not isinstance(rasters, InputError)
        return rasters[0]

    @lru_cache(maxsize=_MAX_SAMPLED_FAMILIES * _MAX_SAMPLED_FILES)
    def read_sample(path: Path) -> FieldSample | None:
        return _read_sample(get_raster(path))

    def find_evidence(layout: NameLayout) -> Evidence | None:
        stored_names = [get_raster(member.path).channel_names for member in layout.families[0]]
        has_stored_names = all(len(names) == 1 for names in stored_names)
        if layout.has_channel_word or (has_stored_names and _are_distinct_channels(stored_names)):
            return Evidence.CHANNEL_NAMES
        families = [
            [read_sample(member.path) for member in family[:_MAX_SAMPLED_FILES]]
            for family in layout.families[:_MAX_SAMPLED_FAMILIES]
        ]
        if _show_same_fields(families):
            return Evidence.CORRELATION
        shape = get_plane_shape([get_raster(layout.families[0][0].path)]) or (0,)
        if layout.named_field_count and max(shape) < _MIN_CONCLUSIVE_SIDE_PX:
            return Evidence.SMALL_SIZE
        return Evidence.APPEARANCE if _lacks_nuclei(layout, families) else None

    matched_paths: set[Path] = set()
    for layout in list_name_layouts(groups, rasters_by_path):
        members = [
            member for family in layout.families for member in family if member.path not in matched_paths
        ]
        if members and (evidence := find_evidence(layout)):
            matched_paths.update(member.path for member in members)
            yield from ((member, evidence) for member in members)


def _show_same_fields(families: Sequence[_SampledFamily]) -> bool:
    """Return whether the images correlate within half of the `families`, or on average within all."""
    match_count = sum(_show_same_field([sample for sample in family if sample]) for family in families)
    return 2 * match_count >= len(families) or _correlate_on_average(families)


def _read_sample(raster: Raster) -> FieldSample | None:
    """Return None for a small, constant or unreadable image, and for a mask, which is rejected as such."""
    axis_sizes = dict(zip(raster.axes, raster.shape, strict=True))
    if min(axis_sizes.get(axis, 0) for axis in "YX") < _MIN_SIDE_PX:
        return None
    planes = [
        RasterPlane(raster, raster.axes, {"Z": axis_sizes.get("Z", 0) // 2, "S": sample_index})
        for sample_index in range(min(axis_sizes.get("S", 1), 3))
    ]
    try:
        with closing(raster):
            pixels = read_central_crop(Channel(planes))
    except InputError:  # The error is reported when the image is processed.
        return None
    return None if not np.ptp(pixels) or is_mask(pixels) else FieldSample(pixels)


def _are_distinct_channels(stored_names: Sequence[tuple[str, ...]]) -> bool:
    names = [name for (name,) in stored_names]
    return all(names) and len(set(names)) == len(names) > len(find_nuclear_channels(names)) > 0


def _show_same_field(samples: Sequence[FieldSample]) -> bool:
    """Return whether at least half of `samples` correlate with another one, of which they are not a copy."""
    matching_indices: set[int] = set()
    for (first_index, first), (second_index, second) in combinations(enumerate(samples), 2):
        cross_spectrum = first.spectrum * second.spectrum.conj()
        peaks = [
            (find_correlation_peak(cross_spectrum, _MAX_OFFSET_PX), _MIN_SIGNIFICANCE),
            (find_correlation_peak(cross_spectrum, _MAX_ALIGNED_OFFSET_PX), _MIN_ALIGNED_SIGNIFICANCE),
        ]
        if any(
            peak.coefficient >= _MIN_COEFFICIENT and peak.significance >= min_significance
            for peak, min_significance in peaks
        ) and not _is_copy(first, second):
            matching_indices |= {first_index, second_index}
    return 2 * len(matching_indices) >= len(samples) > 0


def _correlate_on_average(families: Sequence[_SampledFamily]) -> bool:
    """Return whether two members correlate more within the `families` than between them.

    The difference needs no minimum coefficient, because the artifacts of the camera cancel in it.
    """
    for first_index, second_index in combinations(range(len(families[0])), 2):
        pairs = [
            (first.spectrum, second.spectrum)
            for family in families
            if (first := family[first_index]) and (second := family[second_index])
            if not _is_copy(first, second)
        ]
        pairs = [pair for pair in pairs if pair[0].shape == pairs[0][0].shape]
        if len(pairs) < 2:
            continue
        first_spectra, second_spectra = (np.stack(spectra) for spectra in zip(*pairs, strict=True))
        within = (first_spectra * second_spectra.conj()).mean(axis=0)
        excess = ((first_spectra - first_spectra.mean(axis=0)) * second_spectra.conj()).mean(axis=0)
        if all(
            find_correlation_peak(cross_spectrum, _MAX_ALIGNED_OFFSET_PX).significance
            >= _MIN_ALIGNED_SIGNIFICANCE
            for cross_spectrum in (within, excess)
        ):
            return True
    return False


def _is_copy(first: FieldSample, second: FieldSample) -> bool:
    return bool(np.corrcoef(first.pixels.ravel(), second.pixels.ravel())[0, 1] >= _MIN_COPY_COEFFICIENT)


def _lacks_nuclei(layout: NameLayout, families: Sequence[_SampledFamily]) -> bool:
    """Return whether the files with one of the values do not look like a nuclear stain.

    The more the names resemble those of channels, the less evidence is required.
    """
    if not layout.may_be_channels:
        return False
    roundness_by_value = [
        float(np.median(values))
        for samples in zip(*families, strict=True)
        if (values := [sample.roundness for sample in samples if sample])
    ]
    low_values = [value for value in roundness_by_value if value < _MIN_NUCLEAR_ROUNDNESS]
    if not low_values or layout.named_field_count > 1:
        return bool(low_values)
    has_nuclear_value = max(roundness_by_value) - max(low_values) >= _MIN_ROUNDNESS_DIFFERENCE
    return has_nuclear_value and 3 * len(low_values) >= len(roundness_by_value)
