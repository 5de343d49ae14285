"""The schema of run.json. docs/run-folder.md describes the file."""

import hashlib
import json
import os
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator

from nuclens.core.array_types import ResolvedValue, Shape
from nuclens.core.serialization import StoredModel, declare_json_key
from nuclens.gene_position.settings import ComparisonSettings, Probe
from nuclens.images.locations import ImageLocation
from nuclens.quality.ranker import Ranker
from nuclens.quality.sample_yield import DEFAULT_TARGET_COUNT
from nuclens.quality.selection import Selection
from nuclens.runs.settings import Settings

FORMAT_VERSION = 2


class Stage(StrEnum):
    """A step of the pipeline whose result is stored. The value names its directory under `stages/`."""

    SEGMENT = "segment"
    MEASURE = "measure"
    CORRECTED_MEASURE = "corrected"
    NETWORK_FEATURES = "network"
    APPEARANCE_FEATURES = "appearance"
    LAYOUT_FEATURES = "layout"
    SPOTS = "spots"
    SPOT_PATTERNS = "patterns"
    SPOT_CONDITIONS = "conditions"
    SPOT_CALIBRATION = "calibration"
    QUALITY = "quality"
    OVERVIEW = "overview"


class SkippedFiles(StoredModel):
    """The files and directories of the input that were not read, for one reason."""

    reason: Annotated[str, declare_json_key("reason")]
    files: Annotated[tuple[Path, ...], declare_json_key("files")]


SPOT_STAGES = (Stage.SPOTS, Stage.SPOT_PATTERNS, Stage.SPOT_CONDITIONS, Stage.SPOT_CALIBRATION)
"""The stages that `fish` computes together. Format version 1 had only the first two."""
CORRECTED_STAGES = (Stage.CORRECTED_MEASURE, Stage.QUALITY, *SPOT_STAGES)
"""The stages that describe the corrected labels. The others describe the labels before any correction."""


class AppliedCorrections(StoredModel):
    """The corrections that the labels and tables of an image contain.

    Attributes
    ----------
    revision_ids
        The revisions in corrections.sqlite, in the order in which they apply.
    manual_count
        The number of nuclei that were added or changed.
    conflict_count
        The number of outlines of a later segmentation that the corrections replace or trim.
    """

    revision_ids: Annotated[tuple[str, ...], declare_json_key("revisions")]
    manual_count: Annotated[int, declare_json_key("manual")]
    conflict_count: Annotated[int, declare_json_key("conflicts")]


class ImageRecord(StoredModel):
    """The manifest fields that every input image has, regardless of its status.

    Attributes
    ----------
    id_suffix
        The scene and the time point at the end of `id`, if the files hold several images.
    linked_files
        The files that were read in addition to `files`: metadata, and the rest of an OME-TIFF dataset.
    partial_hashes
        For each file, a hash of its size and of sampled bytes, which is the same for a copy of the file.
    mtime_hash
        One hash for all files, which also covers their modification times.
    stage_keys
        The cache key of each stored result. These results are consistent with the rest of the manifest.
    """

    id: Annotated[str, declare_json_key("id")]
    files: Annotated[tuple[Path, ...], declare_json_key("files")]
    id_suffix: Annotated[str, declare_json_key("variant")]
    linked_files: Annotated[tuple[Path, ...], declare_json_key("linked_files")] = ()
    location: Annotated[ImageLocation, declare_json_key("location")] = ImageLocation()
    partial_hashes: Annotated[tuple[str, ...], declare_json_key("stamps")] = ()
    mtime_hash: Annotated[str | None, declare_json_key("timed_stamp")] = None
    stage_keys: Annotated[dict[Stage, str], declare_json_key("stages")] = Field(default_factory=dict)

    def get_common_fields(self) -> dict[str, Any]:
        """Return the fields that do not depend on the status, as keywords for a record of another status."""
        return {name: getattr(self, name) for name in ImageRecord.model_fields}


class WaitingImage(ImageRecord):
    """An image that has not been processed yet."""

    status: Literal["waiting"] = "waiting"


class FailedImage(ImageRecord):
    """An image that could not be processed."""

    status: Literal["failed"] = "failed"
    error: Annotated[str, declare_json_key("error")]


class ProcessedImage(ImageRecord):
    """An image that has labels and tables, with the metadata from reading it.

    Attributes
    ----------
    nuclear_checksum
        A hash of the pixels that were segmented. Format version 1 recorded none.
    file_channels
        The channel of each of `files`, or no entries if the files are not separate channels. Format version 1
        did not record it.
    spot_error
        The reason why `fish` could not measure this image, which then has none of the `SPOT_STAGES`.
    """

    status: Literal["done"] = "done"
    shape: Annotated[Shape, declare_json_key("shape")]
    plane_count: Annotated[int, declare_json_key("planes")]
    channel_names: Annotated[tuple[str, ...], declare_json_key("channel_names")]
    channel_names_source: Annotated[str, declare_json_key("names_source")]
    axes: Annotated[ResolvedValue[str], declare_json_key("axes")]
    nuclear_channel: Annotated[ResolvedValue[int], declare_json_key("nuclear_channel")]
    pixel_size_um: Annotated[ResolvedValue[float | None], declare_json_key("pixel_size_um")]
    file_grouping: Annotated[str, declare_json_key("pairing")]
    scene_name: Annotated[str, declare_json_key("scene")]
    nucleus_count: Annotated[int, declare_json_key("nuclei")]
    diameter_px: Annotated[ResolvedValue[int | float | None], declare_json_key("diameter_px")]
    measured_columns: Annotated[tuple[str, ...], declare_json_key("columns")]
    nuclear_checksum: Annotated[str | None, declare_json_key("nuclear_checksum")] = None
    file_channels: Annotated[tuple[str, ...] | None, declare_json_key("file_channels")] = None
    spot_error: Annotated[str | None, declare_json_key("spot_error")] = None
    corrections: Annotated[AppliedCorrections | None, declare_json_key("corrections")] = None

    @property
    def revision_ids(self) -> tuple[str, ...]:
        """The ids of the corrections that were applied."""
        return self.corrections.revision_ids if self.corrections else ()

    @property
    def corrections_key(self) -> str:
        """A cache key of the corrections that were applied, which is empty if there are none."""
        return (
            hashlib.sha256(" ".join(self.revision_ids).encode()).hexdigest()[:16] if self.corrections else ""
        )

    @property
    def measurement_stage(self) -> Stage:
        """The stage whose table has the measurements of the current labels."""
        return Stage.CORRECTED_MEASURE if self.corrections else Stage.MEASURE

    def without_stages(self, stages: Collection[Stage]) -> Self:
        """Return a copy that lists no result of `stages`, so that they are computed again."""
        keys = {stage: key for stage, key in self.stage_keys.items() if stage not in stages}
        return self.model_copy(update={"stage_keys": keys})

    @property
    def nuclear_channel_name(self) -> str:
        """The name of the channel that was segmented."""
        return self.channel_names[self.nuclear_channel.value]


class WarningSource(StrEnum):
    """The command that found the cause of a warning. Repeating that command replaces its warnings."""

    SEGMENT = "segment"
    CORRECT = "correct"
    FISH = "fish"
    COMPARE = "compare"


class RunWarning(StoredModel):
    """A warning that bears on a result of the run."""

    source: Annotated[WarningSource, declare_json_key("command")]
    message: Annotated[str, declare_json_key("message")]


def _parse_ranker(value: object) -> Ranker:
    if isinstance(value, Ranker):
        return value
    return Ranker.from_dict(value, "The ranker in run.json")


class RunManifest(StoredModel):
    """The content of run.json.

    Attributes
    ----------
    segmenter_identity
        The method, its settings and the hashes of its networks.
    sample_columns, sample_rows
        The columns that the sample sheet and the regions add, and the sheet's rows by image id.
    target_count
        The number of good nuclei that each sample should reach.
    ratios
        The names of the numerator and the denominator probe of each `--ratio`.
    """

    format_version: Annotated[int, declare_json_key("format_version")] = FORMAT_VERSION
    nuclens_version: Annotated[str, declare_json_key("nuclens_version")]
    segmenter_identity: Annotated[dict[str, str], declare_json_key("segmenter")]
    settings: Annotated[Settings, declare_json_key("settings")]
    sample_columns: Annotated[list[str], declare_json_key("sample_columns")]
    sample_rows: Annotated[dict[str, list[dict[str, str]]], declare_json_key("samples")]
    ranker: Annotated[
        Ranker, PlainValidator(_parse_ranker), PlainSerializer(Ranker.to_dict), declare_json_key("ranker")
    ]
    selection: Annotated[Selection, declare_json_key("selection")] = Selection()
    target_count: Annotated[int, declare_json_key("wanted")] = DEFAULT_TARGET_COUNT
    probes: Annotated[tuple[Probe, ...], declare_json_key("probes")] = ()
    ratios: Annotated[tuple[tuple[str, str], ...], declare_json_key("ratios")] = ()
    comparison: Annotated[ComparisonSettings | None, declare_json_key("question")] = None
    warnings: Annotated[tuple[RunWarning, ...], declare_json_key("warnings")] = ()
    inputs: Annotated[
        tuple[Annotated[WaitingImage | FailedImage | ProcessedImage, Field(discriminator="status")], ...],
        declare_json_key("inputs"),
    ] = ()
    skipped: Annotated[tuple[SkippedFiles, ...], declare_json_key("skipped")] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the manifest as plain JSON values, under its stored keys."""
        # Unlike pydantic's encoder, the standard one accepts file names that are not valid UTF-8.
        return dict(json.loads(json.dumps(self.model_dump(), default=os.fspath)))
