"""The schema of benchmark.json. The `TypedDict` field names are the JSON keys."""

from typing import Literal, TypedDict

from nuclens.evaluation.protocols import ScoringProtocol

FORMAT_VERSION = 1
METADATA_FILE = "benchmark.json"


class Failure(TypedDict):
    """An error that prevented one method from being evaluated on one image or region."""

    method: str
    image: str
    error: str


MaskInterpretation = TypedDict("MaskInterpretation", {"method": str, "as": str, "files": int})
"""The number of mask files (`files`) of one `method` that have the same interpretation (`as`)."""


class _CommonMetadata(TypedDict):
    format_version: int
    nuclens_version: str
    recommendation: str
    methods: dict[str, dict[str, str]]
    """The identity of each method's predictor."""
    failures: list[Failure]


class EstimateMetadata(_CommonMetadata):
    """The content of benchmark.json for a comparison without ground truth."""

    protocol: Literal["estimated"]


class BenchmarkMetadata(_CommonMetadata):
    """The content of benchmark.json for a comparison against ground truth."""

    protocol: ScoringProtocol
    winner: str | None
    """The method that is significantly better than all other methods, or None."""
    read_as: list[MaskInterpretation]
    left_out: list[str]
    """The ids of the regions that are excluded from the means, because not every method was scored."""
