"""Match the spot tables of `--spots` to the probes and images of a run."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError, UsageError
from nuclens.gene_position.settings import Probe
from nuclens.gene_position.spot_tables import (
    SPOT_TABLE_SUFFIXES,
    convert_to_points,
    read_spot_table,
    select_probe_rows,
)
from nuclens.images.channels import find_channel
from nuclens.images.name_matching import CropLocation, ImageIndex
from nuclens.io.files import strip_extension
from nuclens.runs.manifest import ImageRecord, ProcessedImage

_TOOL_AFFIX_PATTERN = re.compile(r"(?:^|(?<=/))RadialSymmetry_results_|[ _.-]spots$", re.IGNORECASE)

type _Table = tuple[Path, pd.DataFrame]


class SpotImporter:
    """Provides the imported points of `probes`. Each table is read once, when first needed.

    `images` are all inputs of the run, so that the spots of one that failed in `segment` are no error.
    """

    def __init__(self, probes: Sequence[Probe], images: Sequence[ImageRecord]) -> None:
        self._probes = probes
        self._paths = {probe: probe.spots_path for probe in probes if probe.spots_path}
        self._images = images

    def read_points(self, image: ProcessedImage) -> dict[str, Array]:
        """Return the (z, y, x) of the imported spots of `image`, by probe name.

        Raises
        ------
        UsageError
            If a table is invalid, or does not say which image and probe its rows belong to.
        InputError
            If `image` has no table, or its table does not fit it.
        """
        points_by_probe = {}
        for probe, path in self._paths.items():
            if image.id not in self._tables_by_path[path]:
                raise InputError(f"{path} has no spots for {image.id}.")
            table_path, table = self._tables_by_path[path][image.id]
            rows = select_probe_rows(
                table,
                table_path,
                probe.name,
                {other.name: find_channel(image.channel_names, other.channel) for other in self._probes},
                image.channel_names,
                is_shared=list(self._paths.values()).count(path) > 1,
            )
            points_by_probe[probe.name] = convert_to_points(rows, table_path, image.shape, image.plane_count)
        return points_by_probe

    @cached_property
    def _tables_by_path(self) -> dict[Path, dict[str, _Table]]:
        """For each value of `--spots`, the table that holds the spots of each image, by its id."""
        return {
            path: self._read_directory(path) if path.is_dir() else self._read_file(path)
            for path in self._paths.values()
        }

    @cached_property
    def _image_index(self) -> ImageIndex[str]:
        return ImageIndex((image.id, image.files, image.id) for image in self._images)

    def _read_directory(self, directory: Path) -> dict[str, _Table]:
        tables: dict[str, _Table] = {}
        for path in sorted(directory.rglob("[!.]*")):
            if path.suffix.lower() not in SPOT_TABLE_SUFFIXES:
                continue
            image_id = self._find_image(strip_extension(path.relative_to(directory).as_posix()))
            if image_id is None:
                _check_has_no_spots(path)
                continue
            if image_id in tables:
                raise UsageError(
                    f"Both {tables[image_id][0]} and {path} hold spots of {image_id}. Remove one."
                )
            table = read_spot_table(path)
            names = table["image"].unique() if "image" in table else []
            if len(names) > 1 or any(self._find_image(name) not in (image_id, None) for name in names):
                raise UsageError(
                    f"{path} is named after {image_id}, but its column image names another image."
                )
            tables[image_id] = path, table
        return tables

    def _read_file(self, path: Path) -> dict[str, _Table]:
        table = read_spot_table(path)
        if "image" in table:
            ids_by_name = {name: self._find_image(name) for name in table["image"].unique()}
            if unknown_names := [name for name, image_id in ids_by_name.items() if image_id is None]:
                raise UsageError(
                    f"{path}: '{unknown_names[0]}' in the column image is not one image of the run."
                )
            image_ids = table["image"].map(ids_by_name)
            return {str(image_id): (path, rows) for image_id, rows in table.groupby(image_ids)}
        image_id = (
            self._images[0].id if len(self._images) == 1 else self._find_image(strip_extension(path.name))
        )
        if image_id is None:
            raise UsageError(
                f"{path} does not say which of the {len(self._images)} images its spots belong to. "
                "Add a column headed image, or pass a directory with one table named after each image."
            )
        return {image_id: (path, table)}

    def _find_image(self, name: str) -> str | None:
        """Return the id of the only image that `name` refers to, or None."""
        for candidate in (name, _TOOL_AFFIX_PATTERN.sub("", name)):
            if image_ids := set(self._image_index.find_region(candidate, CropLocation(candidate), None)[0]):
                return image_ids.pop() if len(image_ids) == 1 else None
        return None


def _check_has_no_spots(path: Path) -> None:
    """Raise `UsageError` if `path`, which matches no image, is a spot table and not a log or a summary."""
    try:
        row_count = len(read_spot_table(path))
    except UsageError:
        return
    if row_count:
        raise UsageError(
            f"{path} holds {row_count} spots, but is not named after exactly one image of the run. "
            "Rename it, or move it out of that directory."
        )
