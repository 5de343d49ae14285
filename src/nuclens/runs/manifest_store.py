"""Read a run's manifest, and read and write the outlines of its regions."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import ValidationError

from nuclens.core.errors import InputError, UsageError, format_error
from nuclens.core.serialization import (
    StoredModel,
    check_format_version,
    declare_json_key,
    format_validation_error,
)
from nuclens.io.atomic_writes import write_json
from nuclens.io.files import normalize_name
from nuclens.runs.directory import RunDirectory
from nuclens.runs.manifest import FORMAT_VERSION, RunManifest
from nuclens.runs.migrations import migrate_from_version_1
from nuclens.runs.settings import Settings
from nuclens.samples.sample_table import SampleTable


class _ImageId(StoredModel):
    id: Annotated[str, declare_json_key("id")]


class RunConfig(StoredModel):
    """The part of run.json that `--config` reads. Its schema is the same in every format version."""

    settings: Annotated[Settings, declare_json_key("settings")]
    inputs: Annotated[tuple[_ImageId, ...], declare_json_key("inputs")] = ()


class _StoredRegions(StoredModel):
    """The content of regions.json: geometries as hexadecimal WKB, by image id."""

    regions: Annotated[dict[str, dict[str, str]], declare_json_key("regions")]
    included_areas: Annotated[dict[str, str], declare_json_key("scopes")]


def read_manifest(directory: RunDirectory) -> RunManifest:
    """Return the manifest of a run in the current format, or raise `UsageError` if it is invalid or newer."""
    with _translate_manifest_errors(directory.manifest):
        manifest_json = json.loads(directory.manifest.read_bytes())
        check_format_version(directory.manifest, manifest_json["format_version"], FORMAT_VERSION)
        if manifest_json["format_version"] == 1:
            manifest_json = migrate_from_version_1(manifest_json, directory)
        return RunManifest.model_validate(manifest_json)


def read_config(path: Path) -> RunConfig:
    """Return the settings and image ids in the run.json at `path`, or raise `UsageError`."""
    with _translate_manifest_errors(path):
        manifest_json = json.loads(path.read_bytes())
        check_format_version(path, manifest_json["format_version"], FORMAT_VERSION)
        return RunConfig.model_validate(manifest_json)


@contextmanager
def _translate_manifest_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else format_error(error)
        raise UsageError(
            f"{path} is not a valid run manifest ({cause}). Check the path, or restore the file."
        ) from error


def write_regions(directory: RunDirectory, samples: SampleTable) -> None:
    """Store the geometries of `samples`, so that the run no longer needs the GeoJSON files."""
    stored_regions = _StoredRegions(
        regions={
            image_id: {name: geometry.wkb_hex for name, geometry in regions.items()}
            for image_id, regions in samples.regions.items()
        },
        included_areas={image_id: geometry.wkb_hex for image_id, geometry in samples.included_areas.items()},
    )
    write_json(directory.regions, stored_regions.model_dump())


def read_sample_table(directory: RunDirectory, manifest: RunManifest) -> SampleTable:
    """Return the sample sheet of `manifest` with the stored regions, or raise `InputError`."""
    sheet_rows = {
        image_id: {normalize_name(row.get("region", "")): row for row in image_rows}
        for image_id, image_rows in manifest.sample_rows.items()
    }
    try:
        stored_regions = _StoredRegions.model_validate(json.loads(directory.regions.read_bytes()))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{directory.regions} is missing or damaged ({format_error(error)}). "
            "Repeat the command that made the run."
        ) from error
    locations = {image.id: image.location for image in manifest.inputs}
    if not stored_regions.regions:
        return SampleTable(manifest.sample_columns, sheet_rows, {}, locations=locations)
    from shapely import from_wkb  # Slow to import, and only regions need it.

    regions = {
        image_id: {name: from_wkb(wkb) for name, wkb in image_regions.items()}
        for image_id, image_regions in stored_regions.regions.items()
    }
    included_areas = {image_id: from_wkb(wkb) for image_id, wkb in stored_regions.included_areas.items()}
    return SampleTable(manifest.sample_columns, sheet_rows, regions, included_areas, locations)
