"""Transfer of the channel names and the calibration in an instrument's metadata files to its rasters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from nuclens.core.errors import InputError
from nuclens.images.file_groups import FileGroup, RastersByPath, get_plane_shape
from nuclens.images.locations import get_plate_directory, parse_field_number
from nuclens.images.naming_schemes import NamingScheme
from nuclens.io.readers.instrument_metadata import InstrumentMetadata


def apply_instrument_metadata(groups: Sequence[FileGroup], rasters_by_path: RastersByPath) -> RastersByPath:
    """Return `rasters_by_path` with the instrument's metadata in the rasters of `groups`.

    The `metadata_files` of each group are set, and a group is rejected if one of them is unreadable.
    """

    @cache
    def read_metadata(scheme: NamingScheme, directory: Path) -> InstrumentMetadata | InputError:
        try:
            metadata = scheme.read_metadata(directory)
        except InputError as error:
            return error
        plate_directory = get_plate_directory(directory)
        if metadata.files or plate_directory == directory:
            return metadata
        return read_metadata(scheme, plate_directory)

    updated_rasters = dict(rasters_by_path)
    for group in groups:
        if group.scheme is None:
            continue
        metadata = read_metadata(group.scheme, group.directory)
        if isinstance(metadata, InputError):
            group.reject(str(metadata).rstrip("."))
            continue
        group.metadata_files = metadata.files
        for path, assignment in group.assignments.items():
            rasters = rasters_by_path[path]
            if isinstance(rasters, InputError):
                continue
            (raster,) = rasters
            channel = metadata.channels.get(parse_field_number(assignment.channel or ""), metadata.default)
            spacing = channel.get_spacing(get_plane_shape(rasters)) or raster.spacing
            if spacing and spacing.is_resolution_tag and group.scheme.has_camera_resolution:
                spacing = None
            name = assignment.marker or channel.name
            updated_rasters[path] = [
                replace(raster, spacing=spacing, channel_names=(name,) if name else raster.channel_names)
            ]
    return updated_rasters
