"""Run a benchmark: find the masks, create the predictors, and compute or estimate their scores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from nuclens.benchmarking.estimation import Estimate, estimate_methods
from nuclens.benchmarking.image_collection import ImageCollection, list_image_files
from nuclens.benchmarking.parameter_search import TunedPredictor
from nuclens.benchmarking.predictors import Predictor, SegmenterPredictor, StoredMaskPredictor
from nuclens.benchmarking.region_scores import GROUND_TRUTH_NAME, RegionScorer
from nuclens.benchmarking.results import Benchmark, build_benchmark
from nuclens.benchmarking.study_design import read_study_design
from nuclens.core.array_types import ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.evaluation.protocols import ScoringProtocol
from nuclens.images.discovery import ImageSource
from nuclens.masks.annotated_regions import AnnotatedRegion, list_annotated_regions
from nuclens.masks.discovery import list_masks
from nuclens.pipeline.segmenter_registry import MethodSpec, load_segmenter
from nuclens.segmentation.classical.algorithms import CLASSICAL_ALGORITHMS
from nuclens.segmentation.classical.segmenter import ClassicalSegmenter
from nuclens.segmentation.network.presets import DEFAULT_METHOD

_DEFAULT_METHODS = (DEFAULT_METHOD, *CLASSICAL_ALGORITHMS)


def run_benchmark(
    *,
    truth_path: Path | None,
    prediction_paths: Mapping[str, Path],
    image_sources: Sequence[ImageSource],
    method_specs: Sequence[str],
    protocol: ScoringProtocol,
    tune: bool,
    sheet_path: Path | None,
    stratify_by: Sequence[str],
    diameter_px: float | None,
    worker_count: int,
    on_progress: ProgressCallback | None,
) -> Benchmark | Estimate:
    """Score the methods against the masks in `truth_path` or, if it is None, estimate the method ranking.

    `nuclens.benchmark` validates the arguments, and documents the parameters and exceptions. No file is
    written.
    """
    image_files = list_image_files(image_sources)
    regions: list[AnnotatedRegion] = []
    stored_masks: list[tuple[str, Path, list[tuple[str, Path]]]] = []
    if truth_path is not None:
        regions, paper_layout_masks = list_annotated_regions(truth_path, image_files)
        stored_masks += [
            (method_name, truth_path, masks) for method_name, masks in paper_layout_masks.items()
        ]
    mask_paths = [region.truth_path for region in regions]
    for method_name, directory in prediction_paths.items():
        masks = list_masks(directory, image_files)
        stored_masks.append((method_name, directory, masks))
        mask_paths += [path for _, path in masks]
    images = ImageCollection(image_sources, mask_paths) if image_sources else None
    study_design = read_study_design(regions, sheet_path, stratify_by)

    def create_predictors(exit_stack: ExitStack) -> Iterator[tuple[str, Predictor]]:
        for method_name, directory, masks in stored_masks:
            yield method_name, StoredMaskPredictor(directory, masks, images)
        for method_spec in map(MethodSpec.from_text, method_specs or (_DEFAULT_METHODS if images else ())):
            if images is None:
                raise UsageError(f"--method {method_spec.name} requires the images. Pass them as --images.")
            segmenter = exit_stack.enter_context(closing(load_segmenter(method_spec, worker_count)))
            yield method_spec.label, SegmenterPredictor(segmenter, images, diameter_px, worker_count)
            if tune and isinstance(segmenter, ClassicalSegmenter):
                yield (
                    f"{method_spec.label} (tuned)",
                    TunedPredictor(
                        segmenter, images, diameter_px, method_spec.options, protocol, study_design.folds
                    ),
                )

    with ExitStack() as exit_stack:
        predictors = _index_predictors(create_predictors(exit_stack))
        has_tuned_predictor = any(isinstance(predictor, TunedPredictor) for predictor in predictors.values())
        if tune and (len(regions) < 2 or not has_tuned_predictor):
            raise UsageError(
                "--tune requires --images, a classical method and at least two annotated regions."
            )
        if truth_path is None and images:
            return estimate_methods(image_sources, images, predictors, diameter_px, on_progress)
        scorer = RegionScorer(predictors, images, protocol)
        scorer.score_regions(regions, on_progress)
    return build_benchmark(scorer, [region.id for region in regions], study_design)


def _index_predictors(named_predictors: Iterable[tuple[str, Predictor]]) -> dict[str, Predictor]:
    """Return the predictors by name. Raise `UsageError` for no predictors, or a reserved or repeated name."""
    predictors: dict[str, Predictor] = {}
    for method_name, predictor in named_predictors:
        if method_name in (*predictors, GROUND_TRUTH_NAME, ""):
            raise UsageError(
                f"The method name '{method_name}' is reserved or already in use. "
                "Choose another, as in --method fiji-like:name=other."
            )
        predictors[method_name] = predictor
    if not predictors:
        raise UsageError(
            "There is nothing to score. Pass --images, or other tools' masks as --pred NAME=DIRECTORY."
        )
    return predictors
