"""Compare the radial positions of random points in true and predicted outlines (`kromp`, 40x and 63x).

python benchmarks/positions.py
"""

from typing import NamedTuple

import cyclopts
import numpy as np
import pandas as pd
from common import NUCLEI_DIRECTORY

import nuclens
from nuclens.core.filters import get_border_pixels
from nuclens.gene_position.agreement import sample_matched_points, summarize_pairs
from nuclens.masks.annotated_datasets import read_annotated_split

MIN_MATCH_IOU = 0.7


class ImageResult(NamedTuple):
    kind: str
    interior_count: int
    point_pairs: pd.DataFrame


def measure_images():
    manifest = (
        pd.read_csv(NUCLEI_DIRECTORY / "manifest.csv")
        .query("set == 'kromp' and split == 'test'")
        .set_index("name")
    )
    for image_name, image, true_labels in read_annotated_split(NUCLEI_DIRECTORY / "kromp" / "test"):
        if manifest.loc[image_name, "objective"] in ("40x", "63x"):
            interior_labels = np.setdiff1d(true_labels, np.append(get_border_pixels(true_labels), 0))
            point_pairs = sample_matched_points(
                true_labels, nuclens.segment(image).labels, interior_labels, MIN_MATCH_IOU
            )
            yield ImageResult(manifest.loc[image_name, "kind"], len(interior_labels), point_pairs)


def main():
    image_results = list(measure_images())
    print(
        "| Images | Interior nuclei | Matched | cedt: correlation | Mean "
        "absolute error | nedt: correlation | Mean absolute error |"
    )
    print("|---" * 7 + "|")
    for kind in ["all", *sorted({image_result.kind for image_result in image_results})]:
        selected_results = [
            image_result for image_result in image_results if kind in ("all", image_result.kind)
        ]
        nucleus_count = sum(image_result.interior_count for image_result in selected_results)
        matched_count = sum(
            image_result.point_pairs["label_a"].nunique() for image_result in selected_results
        )
        summary = summarize_pairs(pd.concat(image_result.point_pairs for image_result in selected_results))
        summary_rows = [row for row in summary if row["shell"] == "all"]
        table_cells = " | ".join(
            f"{row['correlation']:.3f} | {row['mean_absolute_error']:.3f}" for row in summary_rows
        )
        print(
            f"| {kind} ({len(selected_results)}) | {nucleus_count:,} | "
            f"{matched_count / nucleus_count:.0%} | {table_cells} |"
        )


if __name__ == "__main__":
    cyclopts.run(main)
