"""The stage of `rank --fit`: fit a ranker to reviewers' grades or to ground-truth outlines."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, ColumnTable, Plane
from nuclens.core.column_table import concatenate_tables, join_by_label, select_rows, sort_by_label
from nuclens.core.errors import InputError, UsageError
from nuclens.core.windows import expand_window, to_local_window
from nuclens.evaluation.matching import find_best_ious, find_overlaps
from nuclens.evaluation.protocols import prepare_labels
from nuclens.images.name_matching import ImageIndex
from nuclens.masks import read_mask
from nuclens.masks.annotated_regions import AnnotatedRegion, list_annotated_regions
from nuclens.measurement.schema import HASH_COLUMN, Origin
from nuclens.pipeline.labeled_image import LabeledImage, check_features_available
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.quality.features import list_features
from nuclens.quality.grades import FitTarget, check_grade_counts, derive_grades
from nuclens.quality.ranker import Ranker, load_builtin_ranker
from nuclens.quality.validation import GradedDataset, RankerValidation, validate_ranker
from nuclens.runs.manifest import ProcessedImage

logger = logging.getLogger(__name__)

type _Origin = tuple[int, int] | None
"""The `(row, column)` offset of an annotated region in its image, or None if it covers the whole image."""
type _RegionsByImage = dict[str, list[tuple[AnnotatedRegion, _Origin]]]


def fit_run_ranker(
    pipeline: RunPipeline, feature_groups: Sequence[str], truth_directory: Path | None, target: FitTarget
) -> tuple[Ranker, RankerValidation]:
    """Fit and cross-validate a ranker on the run's grades, or on grades derived from `truth_directory`.

    Raises
    ------
    UsageError
        If there are too few grades, or the features are unavailable or constant.
    """
    feature_names = list_features(feature_groups)
    check_features_available(feature_names, pipeline.run.manifest.probes, "--features fish")
    features, grades = _collect_graded_nuclei(pipeline, feature_names, truth_directory)
    check_grade_counts(grades)
    default_ranker = load_builtin_ranker()
    prior_ranker = default_ranker if set(default_ranker.features) <= set(feature_names) else None
    dataset = GradedDataset(features, grades, feature_names, prior_ranker, target)
    ranker = dataset.fit_ranker()
    if ranker is None or not ranker.terms:
        raise UsageError("The graded nuclei do not differ in these features. Pass other --features.")
    grade_source = (
        "outline-derived grades" if truth_directory else f"nuclei graded by {', '.join(grades.columns)}"
    )
    description = f"Fitted to {len(grades):,} {grade_source} in {pipeline.run.folder.path.resolve().name}"
    if target == "mean":
        description += ", with maybe as half"
    network_digest = default_ranker.network_digest if "network" in feature_groups else ""
    return replace(ranker, description=description, network_digest=network_digest), validate_ranker(dataset)


def _collect_graded_nuclei(
    pipeline: RunPipeline, feature_names: Sequence[str], truth_directory: Path | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the features, `subject` and `quality` of each graded nucleus, and its grade by each reviewer."""
    run = pipeline.run
    regions = _match_regions(run.images, truth_directory) if truth_directory else None
    if regions is None and not run.grades.image_ids:
        raise UsageError(
            f"{run.folder.path} has no grades. Grade nuclei with `nuclens review`, or pass --truth."
        )

    def collect_image(image: ProcessedImage, labeled_image: LabeledImage) -> tuple[ColumnTable, Array] | None:
        nuclei = run.read_image_nuclei(image, columns=())
        if regions is None:
            grades = run.grades.find_grades(image.id, nuclei[HASH_COLUMN]).to_numpy()
        else:
            derived_grades = pd.concat(
                _derive_grades(labeled_image.labels, *region) for region in regions[image.id]
            )
            grades = derived_grades.groupby(level=0).max().reindex(nuclei["label"]).to_numpy()[:, None]
        is_graded = ~np.isnan(grades).all(axis=1)
        if image.corrections:  # A corrected outline has no features, and the ranker never scores it.
            is_graded &= nuclei[run.origin_column] != Origin.MANUAL
        if not is_graded.any():
            return None
        graded_nuclei = {name: nuclei[name] for name in ("image", "label", "quality")}
        graded_nuclei = select_rows(
            graded_nuclei | {"subject": run.samples.assign_subjects(image.id, nuclei)}, is_graded
        )
        features = concatenate_tables(
            select_rows(chunk, np.isin(chunk["label"], graded_nuclei["label"]))
            for chunk in labeled_image.read_feature_chunks(feature_names)
        )
        return join_by_label(graded_nuclei, sort_by_label(features)), grades[is_graded]

    graded_ids = run.grades.image_ids if regions is None else regions.keys()
    graded_images = [image for image in run.images if image.id in graded_ids]
    image_results = list(filter(None, pipeline.map_images(collect_image, graded_images)))
    features = pd.DataFrame(
        concatenate_tables(graded_nuclei for graded_nuclei, _ in image_results) if image_results else {}
    )
    grades = pd.DataFrame(
        np.concatenate([image_grades for _, image_grades in image_results]) if image_results else [],
        columns=run.grades.reviewers if regions is None else ["true outlines"],
    )
    if regions is None and (unused_count := run.grades.outline_count - len(grades)):
        logger.warning(
            "%d graded outlines are manual or no longer in this run. Their grades are kept, but not used.",
            unused_count,
        )
    return features, grades.dropna(axis=1, how="all")


def _match_regions(images: Sequence[ProcessedImage], directory: Path) -> _RegionsByImage:
    image_index = ImageIndex((image.id, image.files, image.id) for image in images)
    regions: _RegionsByImage = defaultdict(list)
    unmatched_paths = []
    for region in list_annotated_regions(directory, [path for image in images for path in image.files])[0]:
        image_ids, origin = region.find_sources(image_index, None)
        if len(set(image_ids)) > 1:
            raise UsageError(
                f"{region.truth_path} fits both {image_ids[0]} and {image_ids[-1]}. "
                "Name each mask by its image's id."
            )
        if image_ids:
            regions[image_ids[0]].append((region, origin))
        else:
            unmatched_paths.append(region.truth_path)
    if not regions:
        raise UsageError(f"No mask in {directory} is named like an image of the run, such as {images[0].id}.")
    if unmatched_paths:
        logger.warning(
            "%d masks match no image of the run, such as %s.", len(unmatched_paths), unmatched_paths[0]
        )
    return regions


def _derive_grades(labels: Plane, region: AnnotatedRegion, origin: _Origin) -> pd.Series[float]:
    """Return, by label, the grades of the objects that lie entirely within the annotated region."""
    image_shape = (labels.shape[0], labels.shape[1])
    if origin is None and not region.files_span_field:
        true_mask = read_mask(region.truth_path, image_shape)
    else:
        try:
            true_mask = read_mask(region.truth_path, region.location.shape)
        except InputError as error:
            raise InputError(
                f"{error} A part of an image needs a name that ends like _x0_y0_w256_h256."
            ) from error
    window = region.get_window(
        region.truth_path, image_shape, origin, (len(true_mask.value), true_mask.value.shape[1])
    )
    padded_window = expand_window(window, 1, image_shape)
    inner_window = to_local_window(window, padded_window)
    surrounding_labels = np.array(labels[padded_window])
    predicted_labels = prepare_labels(
        surrounding_labels[inner_window].copy(), "standard", area=true_mask.annotated_area
    )
    surrounding_labels[inner_window] = 0
    overlaps = find_overlaps(true_mask.value, predicted_labels)
    grades = pd.Series(derive_grades(find_best_ious(overlaps)), overlaps.predicted_ids)
    return grades[~grades.index.isin(np.unique(surrounding_labels))]
