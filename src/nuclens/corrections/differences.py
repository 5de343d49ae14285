"""Find the nuclei that an edited mask adds, changes and deletes.

Objects are compared by their pixels, so the mask may number them in any way.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from nuclens.core.array_types import Array, Plane, Window
from nuclens.core.errors import InputError
from nuclens.core.parallel import map_in_threads
from nuclens.core.windows import expand_window, get_full_window, make_tile_grid, to_local_window
from nuclens.corrections.corrected_labels import CorrectedLabels, Edit, count_labels
from nuclens.corrections.edited_masks import EditedMask
from nuclens.corrections.outlines import Geometry, Outline, split_components
from nuclens.io.planes import CachedPlane
from nuclens.io.temporary_arrays import is_slide
from nuclens.masks import MaskEncoding
from nuclens.masks.pixel_encodings import check_label_values
from nuclens.measurement.bounding_boxes import MAX_SLIDE_OBJECT_PX, find_bounding_boxes

MIN_AREA_PX = 8
"""A new component below this area is a remnant of painting or erasing, and not a nucleus."""
_MIN_MATCH_IOU = 0.5
_TILE_PX = 2048
_INITIAL_MARGIN_PX = 32
_MAX_INT32 = 2**31 - 1


class Change(StrEnum):
    """What a correction did to a nucleus."""

    ADDED = "added"
    CHANGED = "changed"
    DELETED = "deleted"


@dataclass(frozen=True)
class MaskEdit:
    """An `edit`, and the number of components below `MIN_AREA_PX` that it omits."""

    edit: Edit
    speck_count: int


class MaskComparison:
    """The overlaps between the objects of `labels` and those of `mask`, wherever the two differ.

    Attributes
    ----------
    unmatched_labels
        The nuclei that no object of `mask` matches at an IoU of 0.5.

    Raises
    ------
    InputError
        If `mask` has a value that is not a valid label.
    """

    def __init__(self, labels: CorrectedLabels, mask: EditedMask, worker_count: int = 1) -> None:
        self._labels = labels
        self._mask = mask
        self._windows_by_value: dict[int, list[Window]] = defaultdict(list)
        intersections = self._count_differing_pixels(worker_count)
        lost_areas = Counter[int]()
        for (label, _), area_px in intersections.items():
            lost_areas[label] += area_px
        involved_labels = {label for pair in intersections for label in pair if label and label in labels}
        for label in involved_labels:
            if equal_area_px := labels.get_area(label) - lost_areas[label]:
                intersections[label, label] = equal_area_px
        mask_areas = Counter[int]()
        for (_, value), area_px in intersections.items():
            mask_areas[value] += area_px
        self.unmatched_labels = set(involved_labels)
        self._edited_labels = set(involved_labels)
        self._edited_areas = {value: area_px for value, area_px in mask_areas.items() if value}
        for (label, value), area_px in intersections.items():
            if not label or not value:
                continue
            union_px = labels.get_area(label) + mask_areas[value] - area_px
            if area_px >= _MIN_MATCH_IOU * union_px:
                self.unmatched_labels.discard(label)
            if area_px == union_px:
                self._edited_labels.remove(label)
                del self._edited_areas[value]

    def build_edit(self, protected_labels: Array) -> MaskEdit:
        """Return the edit that turns the labels into the mask.

        Each connected component of an edited object becomes a nucleus, because painting with a label that
        is in use, or cutting a nucleus with the eraser, leaves two nuclei with one value.

        Parameters
        ----------
        protected_labels
            Nuclei that the mask could not have listed. They are kept unless it draws over them.

        Raises
        ------
        InputError
            If an object of a slide is too large, or polygons overlap.
        """
        old_outlines = {label: self._labels.read_outline(label) for label in sorted(self._edited_labels)}
        plane = CachedPlane(self._mask.plane)
        components: dict[Geometry, Outline] = {}
        for value, area_px in sorted(self._edited_areas.items()):
            self._mask.check_visible(value, area_px)
            windows = self._windows_by_value[value]
            if value in old_outlines:
                windows = [*windows, old_outlines[value].window]
            for window in windows:
                components |= {
                    outline.geometry: outline for outline in self._read_components(plane, value, window)
                }
        erased = [outline for outline in old_outlines.values() if not components.pop(outline.geometry, None)]
        drawn = [outline for outline in components.values() if outline.area_px >= MIN_AREA_PX]
        overlaps = [count_labels(self._labels[outline.window][outline.mask]) for outline in drawn]
        kept_labels = set(protected_labels.tolist()).difference(*overlaps)
        edit = Edit(
            [outline for outline in erased if outline.label not in kept_labels],
            list(self._assign_labels(drawn, overlaps)),
        )
        return MaskEdit(edit, len(components) - len(drawn))

    def _count_differing_pixels(self, worker_count: int) -> Counter[tuple[int, int]]:
        """Count the pixels of each pair of unequal label and mask value, and fill `_windows_by_value`."""

        def compare_tile(tile: Window) -> tuple[Array, Array, Array] | None:
            old_pixels = self._labels[tile]
            new_pixels = np.asarray(self._mask.plane[tile])
            is_different = old_pixels != new_pixels
            if not is_different.any():
                return None
            new_values = new_pixels[is_different]
            check_label_values(self._mask.name, new_values)
            pair_codes = old_pixels[is_different].astype(np.uint64) << 32 | new_values.astype(np.uint64)
            new_pixels = np.where(is_different, new_pixels, 0)
            boxes = find_bounding_boxes(new_pixels, [get_full_window(new_pixels.shape)], 1)
            return *np.unique(pair_codes, return_counts=True), boxes

        tiles = self._mask.edited_windows
        if tiles is None:
            tiles = make_tile_grid(self._labels.shape, _TILE_PX)
        intersections = Counter[tuple[int, int]]()
        for (rows, columns), result in zip(
            tiles, map_in_threads(compare_tile, tiles, worker_count), strict=True
        ):
            if result is None:
                continue
            pair_codes, counts, boxes = result
            for pair_code, count in zip(pair_codes.tolist(), counts.tolist(), strict=True):
                intersections[divmod(pair_code, 1 << 32)] += count
            for value, top, bottom, left, right in boxes.tolist():
                self._windows_by_value[value].append(
                    (
                        slice(rows.start + top, rows.start + bottom),
                        slice(columns.start + left, columns.start + right),
                    )
                )
        return intersections

    def _read_components(self, plane: Plane, value: int, seed_window: Window) -> list[Outline]:
        """Return the complete connected components of `value` that have a pixel in `seed_window`."""
        margin_px = _INITIAL_MARGIN_PX
        while True:
            window = expand_window(seed_window, margin_px, plane.shape)
            components = [
                outline
                for outline in split_components(value, plane[window] == value, window)
                if _intersects_window(outline, seed_window)
            ]
            for outline in components:
                if is_slide(plane.shape) and max(outline.mask.shape) > MAX_SLIDE_OBJECT_PX:
                    raise InputError(
                        f"{self._mask.name}: object {value} spans more than {MAX_SLIDE_OBJECT_PX} px. "
                        "Check that the background was not filled."
                    )
            if all(_is_complete(outline, window, plane.shape) for outline in components):
                return components
            margin_px *= 2

    def _assign_labels(
        self, drawn: Sequence[Outline], overlaps: Sequence[dict[int, int]]
    ) -> Iterator[Outline]:
        """Give each outline the label of a nucleus that it overlaps, else its mask value, else a new one."""
        has_labels = self._mask.encoding is MaskEncoding.LABELS
        candidates = sorted(
            (not (has_labels and label == drawn[index].label), -area_px, index, label)
            for index, areas in enumerate(overlaps)
            for label, area_px in areas.items()
        )
        if has_labels:
            candidates += [
                (True, 0, index, outline.label)
                for index, outline in enumerate(drawn)
                if not self._labels.is_label_used(outline.label) and outline.label <= _MAX_INT32
            ]
        labels_by_index: dict[int, int] = {}
        assigned_labels = set()
        for _, _, index, label in candidates:
            if index not in labels_by_index and label not in assigned_labels:
                labels_by_index[index] = label
                assigned_labels.add(label)
        max_label = max([self._labels.max_label, *assigned_labels])
        for index, outline in enumerate(drawn):
            if index not in labels_by_index:
                max_label += 1
            yield replace(outline, label=labels_by_index.get(index, max_label))


def list_changes(edit: Edit) -> dict[int, Change]:
    """Return the change of each nucleus in `edit`, in ascending order of label."""
    changes = {outline.label: Change.DELETED for outline in edit.erased}
    for outline in edit.drawn:
        changes[outline.label] = Change.CHANGED if outline.label in changes else Change.ADDED
    return dict(sorted(changes.items()))


def _intersects_window(outline: Outline, window: Window) -> bool:
    rows, columns = (
        slice(max(span.start, 0), max(span.stop, 0)) for span in to_local_window(window, outline.window)
    )
    return bool(outline.mask[rows, columns].any())


def _is_complete(outline: Outline, window: Window, shape: tuple[int, ...]) -> bool:
    """Return whether `window` contains all neighbors of `outline` within an image of `shape`."""
    return all(
        outer.start <= inner.start and inner.stop <= outer.stop
        for inner, outer in zip(expand_window(outline.window, 1, shape), window, strict=True)
    )
