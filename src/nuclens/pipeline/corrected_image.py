"""The stages of an image that has corrections, which reuse the tables of its uncorrected labels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from nuclens.core.array_types import ColumnTable
from nuclens.core.column_table import concatenate_tables, select_rows
from nuclens.core.windows import expand_window
from nuclens.corrections.corrected_labels import INDEX_COLUMNS, CorrectedLabels, Edit, count_labels
from nuclens.io.tables import LazyTable
from nuclens.io.temporary_arrays import CHUNK_PX
from nuclens.measurement.object_groups import group_boxes_by_tile
from nuclens.measurement.schema import MANUAL_COLUMN
from nuclens.pipeline.label_sources import FractionCallback, ignore_progress
from nuclens.pipeline.labeled_image import LabeledImage
from nuclens.runs.manifest import Stage


def apply_edits(base: LabeledImage, edits: Iterable[Edit]) -> CorrectedLabels:
    """Return the labels of `base`, an uncorrected image, with `edits` applied."""
    return CorrectedLabels(base.labels, base.measure_nuclei().read_columns(INDEX_COLUMNS), edits)


@dataclass(frozen=True)
class CorrectedImage(LabeledImage):
    """An image whose `labels` are those of `base` after the edits that `read_edits` returns.

    Only the corrected nuclei and their neighbors are measured again. The ranker's features are those of the
    uncorrected labels, so a manual outline has none, and its quality is 1.
    """

    base: LabeledImage
    read_edits: Callable[[], Sequence[Edit]]

    @override
    def measure_nuclei(self, on_progress: FractionCallback = ignore_progress) -> LazyTable:
        return self.cache.get_or_compute(
            Stage.CORRECTED_MEASURE, lambda: self.cache.keys[Stage.MEASURE], self._patch_measurements
        )

    @cached_property
    def _corrected_labels(self) -> CorrectedLabels:
        return apply_edits(self.base, self.read_edits())

    @override
    def _compute_quality(self) -> ColumnTable:
        labels = self._corrected_labels
        predicted = super()._compute_quality()
        # The prediction was made for the outline before it was trimmed.
        predicted["quality"][np.isin(predicted["label"], labels.list_truncated_labels())] = 0
        manual = {
            "label": np.array(list(labels.manual_labels), predicted["label"].dtype),
            "quality": np.ones(len(labels.manual_labels), predicted["quality"].dtype),
        }
        table = concatenate_tables([predicted, manual])
        return table | {MANUAL_COLUMN: np.isin(table["label"], manual["label"])}

    @override
    def _read_shape_chunks(self) -> Iterator[ColumnTable]:
        labels = self._corrected_labels
        omitted_labels = [
            outline.label
            for outline in labels.removed
            if outline.label not in labels or outline.label in labels.manual_labels
        ]
        for chunk in self.base._read_shape_chunks():
            yield select_rows(chunk, ~np.isin(chunk["label"], omitted_labels))

    @override
    def _get_outline_feature_tables(self, feature_groups: set[str]) -> dict[Stage, LazyTable]:
        return self.base._get_outline_feature_tables(feature_groups)

    def _patch_measurements(self) -> Iterator[ColumnTable]:
        labels = self._corrected_labels
        with self.open_image() as image:
            measurer = self._create_measurer(image)
            affected_labels: set[int] = set()
            for outline in [*labels.removed, *labels.added]:
                window = expand_window(outline.window, measurer.margin_px + 1, labels.shape)
                affected_labels.update(count_labels(labels[window]))
            obsolete_labels = [*affected_labels, *labels.removed.labels]
            for chunk in self.base.measure_nuclei().read_chunks():
                yield select_rows(chunk, ~np.isin(chunk["label"], obsolete_labels))
            if affected_labels:
                windows = {label: labels.read_outline(label).window for label in sorted(affected_labels)}
                boxes = np.array(
                    [
                        (label, rows.start, rows.stop, columns.start, columns.stop)
                        for label, (rows, columns) in windows.items()
                    ],
                    np.uint32,
                )
                yield from self.executor.map(measurer, group_boxes_by_tile(boxes, CHUNK_PX))
