"""Count the nuclei of each image and region, and those that are positive for each marker."""

import logging
from collections import defaultdict

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import count_rows
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run

logger = logging.getLogger(__name__)

ALL_REGIONS = "(all)"


class CountAccumulator:
    """Builds counts.csv from the chunks of a run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._flag_columns = [threshold.flag_column for threshold in run.thresholds]
        # The denominator of a fraction is the number of nuclei that have a value for that marker.
        self._measured_columns = [f"{name}_measured" for name in self._flag_columns]
        self._count_columns = ["nuclei", *self._flag_columns, *self._measured_columns]
        self._counts_by_image: dict[str, dict[str, Array]] = defaultdict(dict)

    @property
    def required_columns(self) -> list[str]:
        """The names of the columns that `add_chunk` reads."""
        return [threshold.column for threshold in self._run.thresholds]

    def add_chunk(self, image: ProcessedImage, nuclei: ColumnTable) -> None:
        """Add `nuclei`, a chunk of the rows of `image`, to the counts."""
        row_count = count_rows(nuclei)
        if image.id in self._run.samples.regions:
            region_indices, region_names = pd.factorize(nuclei["region"])
        else:
            region_indices, region_names = np.zeros(row_count, int), np.array([""], object)
        weights = [np.ones(row_count), *(np.nan_to_num(nuclei[name]) for name in self._flag_columns)]
        weights += [~np.isnan(nuclei[name]) for name in self._flag_columns]
        sums_by_region = np.transpose(
            [np.bincount(region_indices, weight, len(region_names)) for weight in weights]
        )
        totals_by_region = self._counts_by_image[image.id]
        for region_name, region_sums in zip(region_names, sums_by_region, strict=True):
            totals_by_region[region_name] = totals_by_region.get(region_name, 0) + region_sums

    def build_table(self) -> pd.DataFrame:
        """Return the content of counts.csv."""
        rows = [row for image in self._run.images for row in self._list_rows(image)]
        text_columns = [name for name in self._run.samples.columns if name != "region"]
        if "scene" not in text_columns and any(row["scene"] for row in rows):
            text_columns.append("scene")
        leading_columns = ["image", "region", *text_columns, "nuclei", "area_mm2"]
        all_counts = pd.DataFrame(rows)
        count_table = all_counts.reindex(columns=[*leading_columns, *self._flag_columns])
        count_table = count_table.fillna(dict.fromkeys(text_columns, "")).astype({"nuclei": int})
        area_mm2 = count_table["area_mm2"].replace(0, np.nan)
        count_table.insert(len(leading_columns), "nuclei_per_mm2", count_table["nuclei"] / area_mm2)
        for name, measured_name in zip(self._flag_columns, self._measured_columns, strict=True):
            count_table[f"{name}_share"] = count_table[name] / all_counts[measured_name].replace(0, np.nan)
            count_table[f"{name}_per_mm2"] = count_table[name] / area_mm2
        return count_table

    def _list_rows(self, image: ProcessedImage) -> list[dict[str, object]]:
        samples = self._run.samples
        unmeasured_thresholds = [
            threshold for threshold in self._run.thresholds if threshold.column not in image.measured_columns
        ]
        for threshold in unmeasured_thresholds:
            logger.warning("%s has no %s, so its positive counts are empty.", image.id, threshold.column)
        counts_by_region = self._counts_by_image[image.id]
        areas_px = samples.measure_region_areas(image.id, image.shape)
        zero_counts = np.zeros(len(self._count_columns))
        region_totals = [(ALL_REGIONS, sum(areas_px.values()), sum(counts_by_region.values(), zero_counts))]
        if image.id in samples.regions:
            region_totals += [
                (name, area_px, counts_by_region.get(name, zero_counts)) for name, area_px in areas_px.items()
            ]
        pixel_area_mm2 = ((image.pixel_size_um.value or np.nan) / 1000) ** 2
        return [
            {
                "scene": image.scene_name,
                **samples.find_row(image.id, region_name),
                "image": image.id,
                "region": region_name,
                "area_mm2": area_px * pixel_area_mm2,
                **dict(zip(self._count_columns, region_counts, strict=True)),
                **{threshold.flag_column: np.nan for threshold in unmeasured_thresholds},
            }
            for region_name, area_px, region_counts in region_totals
        ]
