"""A label image with corrections applied, in memory that is proportional to the corrections."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, Plane, Window
from nuclens.core.column_table import select_rows, sort_by_label
from nuclens.core.errors import InputError
from nuclens.core.windows import expand_window, get_full_window
from nuclens.corrections.outlines import Outline, OutlineSet, split_components
from nuclens.io.planes import CachedPlane

INDEX_COLUMNS = ("label", "x_px", "y_px", "area_px")
"""The columns of the nucleus table with which `CorrectedLabels` locates an object."""
_MIN_REPLACED_FRACTION = 0.5
_MIN_INTACT_FRACTION = 0.9


@dataclass(frozen=True)
class Edit:
    """One correction of one image. A changed nucleus has its old outline in `erased`, and its new in `drawn`.

    An edit consists of pixels, not of references to labels, so it also applies to another segmentation.
    """

    erased: Sequence[Outline]
    drawn: Sequence[Outline]


class CorrectedLabels:
    """The plane that results from applying `edits` in order to `base`, the uncorrected labels.

    An edit removes each object of which it erased or drew at least half. Any other object loses the pixels
    that were drawn, and keeps its largest component. For the labels in which the edit was made, this
    reproduces the edited mask.

    Parameters
    ----------
    base_nuclei
        The `INDEX_COLUMNS` of every object of `base`.

    Attributes
    ----------
    removed
        The objects of `base` that were deleted, replaced or trimmed.
    added
        The objects that are not in `base`: those that were drawn, and the trimmed ones.
    manual_labels
        The labels of the objects that were drawn.
    conflict_count
        The number of objects that were removed or trimmed although no edit had erased exactly their pixels.
    """

    def __init__(self, base: Plane, base_nuclei: ColumnTable, edits: Iterable[Edit] = ()) -> None:
        self.shape = base.shape
        self.removed = OutlineSet()
        self.added = OutlineSet()
        self.manual_labels: set[int] = set()
        self.conflict_count = 0
        self._base = CachedPlane(base)
        self._base_nuclei = sort_by_label(base_nuclei)
        self._row_indices = {label: index for index, label in enumerate(self._base_nuclei["label"].tolist())}
        self.max_label = max(self._row_indices, default=0)
        for edit in edits:
            self._apply_edit(edit)

    def __getitem__(self, window: Window) -> Array:
        pixels = np.array(self._base[window], np.uint32)
        self.patch_pixels(pixels, window)
        return pixels

    def __contains__(self, label: int) -> bool:
        return label in self.added or (label in self._row_indices and label not in self.removed)

    def __len__(self) -> int:
        return len(self._row_indices) - len(self.removed) + len(self.added)

    def is_label_used(self, label: int) -> bool:
        """Return whether an object has `label`, or had it in the uncorrected labels."""
        return label in self._row_indices or label in self.added

    def is_modified(self, window: Window) -> bool:
        """Return whether `window` may differ from the uncorrected labels."""
        return bool(self.removed.find_outlines(window) or self.added.find_outlines(window))

    def patch_pixels(self, pixels: Array, window: Window, step: int = 1) -> None:
        """Correct `pixels`, every `step`-th row and column of `window` of the base labels, in place."""
        for outline in self.removed.find_outlines(window):
            outline.draw_into(pixels, window, 0, step)
        for outline in self.added.find_outlines(window):
            outline.draw_into(pixels, window, outline.label, step)

    def get_area(self, label: int) -> int:
        """Return the pixel count of the object `label`."""
        if label in self.added:
            return self.added[label].area_px
        return int(self._base_nuclei["area_px"][self._row_indices[label]])

    def list_nuclei(self) -> ColumnTable:
        """Return the `INDEX_COLUMNS` of every object."""
        nuclei = select_rows(self._base_nuclei, ~np.isin(self._base_nuclei["label"], self.removed.labels))
        added_rows = []
        for outline in self.added:
            rows, columns = np.nonzero(outline.mask)
            added_rows.append(
                (outline.label, outline.left + columns.mean(), outline.top + rows.mean(), len(rows))
            )
        added_columns = np.reshape(added_rows, (-1, len(INDEX_COLUMNS))).T
        return {
            name: np.append(nuclei[name], column.astype(nuclei[name].dtype))
            for name, column in zip(INDEX_COLUMNS, added_columns, strict=True)
        }

    def list_truncated_labels(self) -> list[int]:
        """Return the labels of the trimmed objects that lost more than a tenth of their area."""
        return [
            outline.label
            for outline in self.added
            if outline.label not in self.manual_labels
            and outline.area_px < _MIN_INTACT_FRACTION * self.removed[outline.label].area_px
        ]

    def read_outline(self, label: int) -> Outline:
        """Return the object `label`, or raise `InputError` if the base labels contradict their table."""
        if label in self.added:
            return self.added[label]
        row, column = (int(self._base_nuclei[name][self._row_indices[label]]) for name in ("y_px", "x_px"))
        area_px = self.get_area(label)
        margin_px = math.isqrt(area_px) + 1
        while True:
            window = expand_window((slice(row, row + 1), slice(column, column + 1)), margin_px, self.shape)
            mask = self._base[window] == label
            if np.count_nonzero(mask) == area_px:
                return Outline.from_mask(label, mask, window)
            if window == get_full_window(self.shape):
                raise InputError(
                    f"Object {label} does not have its stored area of {area_px} px. "
                    "Delete the run's `stages` directory, and repeat the command that made the run."
                )
            margin_px *= 2

    def _apply_edit(self, edit: Edit) -> None:
        drawn = OutlineSet(edit.drawn)
        covered_areas = Counter[int]()
        for outline in drawn:
            covered_areas.update(count_labels(self[outline.window][outline.mask]))
        overdrawn_labels = set(covered_areas)
        for outline in edit.erased:
            erased_mask = outline.mask & (drawn.render_window(outline.window) == 0)
            covered_areas.update(count_labels(self[outline.window][erased_mask]))
        erased_geometries = {outline.geometry for outline in edit.erased}
        for label, covered_area_px in covered_areas.items():
            is_replaced = covered_area_px >= _MIN_REPLACED_FRACTION * self.get_area(label)
            if not is_replaced and label not in overdrawn_labels:
                continue
            outline = self.read_outline(label)
            self.conflict_count += outline.geometry not in erased_geometries
            self._remove_object(outline)
            if is_replaced:
                self.manual_labels.discard(label)
            else:
                remaining_mask = outline.mask & (drawn.render_window(outline.window) == 0)
                components = split_components(label, remaining_mask, outline.window)
                self.added.add_outline(max(components, key=lambda component: component.area_px))
        self.max_label = max([self.max_label, *(outline.label for outline in drawn)])
        for outline in drawn:
            label = outline.label
            if label in self:  # Another segmentation uses this label for a different nucleus.
                self.max_label += 1
                label = self.max_label
            self.added.add_outline(Outline(label, outline.top, outline.left, outline.mask))
            self.manual_labels.add(label)

    def _remove_object(self, outline: Outline) -> None:
        if outline.label in self.added:
            self.added.remove_outline(outline.label)
        else:
            self.removed.add_outline(outline)


def count_labels(pixels: Array) -> dict[int, int]:
    """Return the number of `pixels` that have each nonzero label."""
    labels, counts = np.unique(pixels[pixels > 0], return_counts=True)
    return dict(zip(labels.tolist(), counts.tolist(), strict=True))
