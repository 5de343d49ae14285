"""Build and save the result tables of a benchmark."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nuclens import __version__
from nuclens.benchmarking.metadata import (
    FORMAT_VERSION,
    METADATA_FILE,
    BenchmarkMetadata,
    EstimateMetadata,
    Failure,
)
from nuclens.benchmarking.region_scores import RegionPreview, RegionScorer
from nuclens.benchmarking.study_design import StudyDesign
from nuclens.core.errors import InputError
from nuclens.evaluation import MatchCounts
from nuclens.evaluation.summaries import (
    ERROR_TYPES,
    Recommendation,
    compare_methods,
    recommend_method,
    summarize_scores,
)
from nuclens.io.atomic_writes import write_json
from nuclens.io.output_layout import check_output_directory
from nuclens.io.outputs import OutputDirectory
from nuclens.io.tables import write_csv

logger = logging.getLogger(__name__)

TABLE_NAMES = ("scores", "images", "summary", "differences")
_TABLE_FILES = tuple(f"{name}.csv" for name in TABLE_NAMES)
_FIGURE_PATTERNS = ("means", "f1-by-*", "faults", "strata-*", "time")
_MATCH_COLUMNS = ("tp", "fp", "fn", "precision", "recall", "f1", "jaccard")
_SCORE_COLUMNS = ("auc", "panoptic_quality", *ERROR_TYPES)
_PRIMARY_IOU_THRESHOLD = 0.5


@dataclass(frozen=True)
class Benchmark:
    """The scores of several methods against ground truth, as returned by :func:`nuclens.benchmark`.

    The manual's column reference describes the columns of the four tables.

    Attributes
    ----------
    scores : pandas.DataFrame
        Match counts, precision, recall, F1 and Jaccard index for each method, region and IoU threshold.
    images : pandas.DataFrame
        One row for each method and region, with the scores at IoU 0.5, the error counts, the run time and
        the columns of the sample sheet.
    summary : pandas.DataFrame
        The mean scores of each method with their confidence intervals, overall and in each stratum. Only
        regions on which every method was scored are included.
    differences : pandas.DataFrame
        The paired differences between the methods, with their confidence intervals.
    recommendation : Recommendation
        The conclusion. Its ``winner`` is the method that is significantly better than all others, or None,
        and its ``text`` is the explanation.
    failures : list of dict
        The ``method``, ``image`` and ``error`` of each mask or image that could not be scored.
    metadata : dict
        The content of ``benchmark.json``.
    previews : list of RegionPreview
        The regions that the report shows, in order of increasing nucleus density.
    """

    scores: pd.DataFrame
    images: pd.DataFrame
    summary: pd.DataFrame
    differences: pd.DataFrame
    recommendation: Recommendation
    failures: list[Failure]
    metadata: BenchmarkMetadata
    previews: list[RegionPreview]

    def save_tables(self, directory: Path) -> None:
        """Write ``benchmark.json`` and the four tables, as CSV files, to ``directory``."""
        write_result_files(directory, self.metadata, {name: getattr(self, name) for name in TABLE_NAMES})


def check_benchmark_directory(directory: Path) -> None:
    """Raise `UsageError` if writing to `directory` would overwrite files that no benchmark created."""
    check_output_directory(directory, METADATA_FILE, ["report.html", "figures", *_TABLE_FILES])


def replace_benchmark(directory: Path) -> AbstractContextManager[Path]:
    """Yield a staging directory, whose files replace the files of an earlier benchmark in `directory`."""
    output_directory = OutputDirectory(directory, METADATA_FILE)
    obsolete_names = (
        output_directory.list_outputs()
        or [  # The list is empty if the directory has no checksums.
            *(
                f"figures/{path.name}"
                for pattern in _FIGURE_PATTERNS
                for path in directory.glob(f"figures/{pattern}.svg")
            ),
            *_TABLE_FILES,
        ]
    )
    return output_directory.replace_files(obsolete_names)


def write_result_files(
    directory: Path, metadata: BenchmarkMetadata | EstimateMetadata, tables: Mapping[str, pd.DataFrame]
) -> None:
    """Write `metadata` as benchmark.json, and each of `tables` as a CSV file named after its key."""
    write_json(directory / METADATA_FILE, metadata)
    for table_name, table in tables.items():
        write_csv(directory / f"{table_name}.csv", list(table.columns), [table])


def build_benchmark(scorer: RegionScorer, region_ids: Sequence[str], design: StudyDesign) -> Benchmark:
    """Aggregate the results of `scorer`. The means include only regions on which every method was scored.

    Parameters
    ----------
    scorer
        A scorer whose `score_regions` has returned.
    region_ids
        The ids of all regions, including the regions that could not be scored.
    design
        The sample metadata and the strata of the regions.

    Raises
    ------
    InputError
        If there is no region on which every method was scored.
    """
    if not scorer.region_scores:
        raise InputError("No region could be scored. The preceding errors state the causes.")
    score_table = pd.DataFrame(
        {
            "method": region_score.method,
            "image": region_score.region_id,
            "threshold": threshold,
            **_to_columns(match_counts),
        }
        for region_score in scorer.region_scores
        for threshold, match_counts in region_score.score.counts.items()
    )
    image_table = _build_image_table(scorer, design)
    comparable_rows = image_table[image_table["in_means"]]
    if comparable_rows.empty:
        raise InputError(
            "No region was scored for every method. The preceding errors name the missing masks."
        )
    comparable_ids = set(comparable_rows["image"])
    excluded_ids = [region_id for region_id in region_ids if region_id not in comparable_ids]
    if excluded_ids:
        logger.warning(
            "%d of %d regions are excluded from all means, so that every method has the same regions.",
            len(excluded_ids),
            len(region_ids),
        )
    recommendation = recommend_method(comparable_rows)
    metadata = BenchmarkMetadata(
        format_version=FORMAT_VERSION,
        nuclens_version=__version__,
        protocol=scorer.protocol,
        recommendation=recommendation.text,
        winner=recommendation.winner,
        methods={method: predictor.identity for method, predictor in scorer.predictors.items()},
        read_as=[
            {"method": method, "as": description, "files": file_count}
            for (method, description), file_count in scorer.mask_description_counts.items()
        ],
        left_out=excluded_ids,
        failures=scorer.failures,
    )
    return Benchmark(
        scores=score_table,
        images=image_table,
        summary=summarize_scores(comparable_rows, design.strata),
        differences=compare_methods(comparable_rows, design.strata),
        recommendation=recommendation,
        failures=scorer.failures,
        metadata=metadata,
        previews=sorted(scorer.previews, key=lambda preview: preview.density),
    )


def _build_image_table(scorer: RegionScorer, design: StudyDesign) -> pd.DataFrame:
    image_table = pd.DataFrame(
        {
            "method": region_score.method,
            "image": region_score.region_id,
            "density": region_score.density,
            "seconds_per_megapixel": region_score.seconds_per_megapixel,
            **_to_columns(region_score.score.counts[_PRIMARY_IOU_THRESHOLD]),
            **{name: getattr(region_score.score, name) for name in _SCORE_COLUMNS},
            **design.region_metadata[region_score.region_id],
        }
        for region_score in scorer.region_scores
    )
    method_indices = {method: index for index, method in enumerate(scorer.predictors)}
    image_table = image_table.sort_values(
        "method", key=lambda methods: methods.map(method_indices), kind="stable", ignore_index=True
    )
    image_table["in_means"] = (
        image_table.groupby("image")["method"].transform("size") == image_table["method"].nunique()
    )
    return image_table


def _to_columns(match_counts: MatchCounts) -> dict[str, float]:
    return {name: getattr(match_counts, name) for name in _MATCH_COLUMNS}
