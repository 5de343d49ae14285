"""Discovery of the images in input files and directories, and assignment of unique image ids."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from nuclens.core.array_types import ResolvedValue
from nuclens.core.errors import InputError, UsageError
from nuclens.core.sequences import count_common_prefix
from nuclens.images.assembly import assemble_image, resolve_part_axes
from nuclens.images.channel_order import describe_missing_channels
from nuclens.images.channels import resolve_raster_channels
from nuclens.images.file_grouping import group_files
from nuclens.images.file_groups import FileAssignment, FileGroup, RastersByPath, get_stem
from nuclens.images.image import Image, ImagePart, ReadOptions
from nuclens.images.locations import ImageLocation, create_location, shorten_plate_names
from nuclens.io.files import SkipReason, find_files, get_natural_sort_key, normalize_name
from nuclens.io.readers import IMAGE_SUFFIXES, open_rasters
from nuclens.io.readers.ome_companion import COMPANION_SUFFIX, list_companion_pixel_files
from nuclens.io.readers.raster import Raster

logger = logging.getLogger(__name__)

_ID_CANDIDATE_COUNT = 4
# File names are limited to 255 bytes, which must also accommodate a suffix and an extension.
_MAX_ID_COMPONENT_BYTES = 200


@dataclass(frozen=True)
class ImageSource:
    """A discovered image of which only the headers have been read.

    Attributes
    ----------
    id
        The image id, which is unique within one call of `discover_images`.
    files
        The files that contain the image. The tuple is empty for an in-memory array.
    read_options
        The options with which `open_image` interprets the files.
    parts
        One raster per file.
    file_grouping
        A description of how the files were grouped, for display.
    scene_index, time_index
        The indices of the image's scene and time point within `files`.
    id_suffix
        The suffix of `id` that encodes the scene and the time point, such as `_s1_t0`.
    time_suffix
        The suffix of `id_suffix` that encodes the time point. It is empty unless the scene is a time series.
    error
        The error that `open_image` raises, if the image is unreadable or ambiguous.
    aliases
        Additional normalized names for a sample sheet. Several images may have the same alias.
    location
        The plate, well, site and time point.
    metadata_files
        The instrument's files that supply channel names or the calibration.
    """

    id: str
    files: tuple[Path, ...]
    read_options: ReadOptions
    parts: Sequence[ImagePart] = ()
    file_grouping: str = "one file"
    scene_index: int = 0
    time_index: int = 0
    id_suffix: str = ""
    time_suffix: str = ""
    error: InputError | None = None
    aliases: tuple[str, ...] = ()
    location: ImageLocation = field(default_factory=ImageLocation)
    metadata_files: tuple[Path, ...] = ()

    @property
    def scene_id(self) -> str:
        """The image id without its time point."""
        return self.id.removesuffix(self.time_suffix)

    @property
    def scene_key(self) -> tuple[tuple[Path, ...], int]:
        """A key that is equal for all time points of one scene, and for no other images."""
        return self.files, self.scene_index

    @property
    def linked_files(self) -> list[Path]:
        """The files that are read in addition to `files`: metadata, and the rest of an OME-TIFF dataset."""
        return [*(path for part in self.parts for path in part.raster.files[1:]), *self.metadata_files]

    def open_image(self, stored_nuclear_channel: ResolvedValue[int] | None = None) -> Image:
        """Assemble the image, or raise `InputError` if it is unreadable or ambiguous.

        `stored_nuclear_channel` is the channel that a run segmented, which replaces the selection.
        """
        if self.error:
            raise self.error
        try:
            return assemble_image(
                self.parts,
                self.read_options,
                image_id=self.id,
                scene_id=self.scene_id,
                time_index=self.time_index,
                file_grouping=self.file_grouping,
                stored_nuclear_channel=stored_nuclear_channel,
            ).with_info(location=self.location)
        finally:
            for part in self.parts:
                part.raster.close()


@dataclass(frozen=True)
class Discovery:
    """The images in the inputs, and the files that belong to none.

    Attributes
    ----------
    sources
        One source per scene and time point, in natural order of the ids. An unreadable image is included with
        its `error`, so that a batch can process the remaining images.
    skipped_files
        The files and directories that are not read, by reason.
    warnings
        The irregularities that bear on the results, such as a channel that some images lack.
    """

    sources: list[ImageSource]
    skipped_files: dict[SkipReason, list[Path]] = field(default_factory=dict)
    warnings: Sequence[str] = ()


def discover_inputs(inputs: Sequence[Path], read_options: ReadOptions) -> Discovery:
    """List the images in the files and directories `inputs`.

    Only headers are read, except for a bounded sample of the files whose names are ambiguous.

    Raises
    ------
    UsageError
        If `inputs` contain no image file, or if `read_options.pair` is invalid.
    """
    skip_reasons: dict[Path, SkipReason] = {}
    roots_by_path = find_files(inputs, IMAGE_SUFFIXES, skip_reasons.__setitem__)
    rasters_by_path = _open_files(roots_by_path, follows_metadata=read_options.pair != "off")
    groups: list[FileGroup] = []
    if rasters_by_path:
        groups, rasters_by_path = group_files(rasters_by_path, read_options, skip_reasons.__setitem__)
    if not groups:
        input_names = ", ".join(map(str, inputs)) or "The input"
        remainder = ", except for thumbnails" if roots_by_path else ""
        raise UsageError(f"{input_names} contains no image file{remainder}. Check the path.")

    located_sources = [
        (group.directory, source)
        for group in groups
        for source in _list_sources(group, rasters_by_path, read_options)
    ]
    sources = _assign_ids(located_sources, roots_by_path)
    locations = shorten_plate_names([source.location for source in sources])
    sources = [
        replace(source, location=location) for source, location in zip(sources, locations, strict=True)
    ]
    used_paths = {path.absolute() for source in sources for path in (*source.files, *source.linked_files)}
    skipped_files: dict[SkipReason, list[Path]] = {}
    for path, reason in skip_reasons.items():
        if path.absolute() not in used_paths:
            skipped_files.setdefault(reason, []).append(path)
    sources.sort(key=lambda source: get_natural_sort_key(source.id))
    return Discovery(sources, skipped_files, list(describe_missing_channels(groups)))


def discover_images(inputs: Sequence[Path], read_options: ReadOptions) -> list[ImageSource]:
    """Return the `sources` of `discover_inputs`, and log the skipped composites and the warnings."""
    discovery = discover_inputs(inputs, read_options)
    if derived_paths := discovery.skipped_files.get(SkipReason.DERIVED_IMAGE):
        logger.warning(
            "Skipped %d composites or masks of other images, such as %s. Pass --pair off to include them.",
            len(derived_paths),
            derived_paths[0],
        )
    for message in discovery.warnings:
        logger.warning("%s", message)
    return discovery.sources


def open_stored_sources(
    files: Sequence[Path], file_channels: Sequence[str], read_options: ReadOptions
) -> list[ImageSource]:
    """Return the scenes and time points of `files`, which a run has grouped before.

    `file_channels` has the channel of each file, or is empty if the files are not separate channels.
    """
    channel_names = dict(zip(files, file_channels, strict=False))
    group = FileGroup(
        files[0].parent, "", dict.fromkeys(files, FileAssignment(())), channel_names=channel_names
    )
    return _list_sources(group, {path: _open_file(path) for path in files}, read_options)


def split_time_points(source: ImageSource) -> Iterator[ImageSource]:
    """Yield one source per time point, or one source with an `error` if the axes cannot be resolved."""
    time_counts = set()
    try:
        for part in source.parts:
            axes = resolve_part_axes(part, source.read_options).value
            time_counts.add(part.raster.shape[axes.index("T")] if "T" in axes else 1)
        if len(time_counts) > 1:
            raise InputError(
                f"{source.files[0]}: the paired files differ in their number of time points. Pass --pair off."
            )
    except InputError as error:
        yield replace(source, error=error)
        return
    (time_count,) = time_counts
    for time_index in range(time_count):
        time_suffix = f"_t{time_index}" if time_count > 1 else ""
        yield replace(
            source,
            time_index=time_index,
            time_suffix=time_suffix,
            id_suffix=source.id_suffix + time_suffix,
            location=replace(source.location, time_point=str(time_index)) if time_suffix else source.location,
        )


def _open_file(path: Path) -> Sequence[Raster] | InputError:
    try:
        return list(map(resolve_raster_channels, open_rasters(path)))
    except InputError as error:
        return error


def _open_files(roots_by_path: dict[Path, Path], *, follows_metadata: bool) -> RastersByPath:
    """Read the headers of the files in `roots_by_path`, and each multi-file OME-TIFF dataset only once.

    If `follows_metadata` is true, a file that refers to a separate metadata file is replaced by that file,
    which is added to `roots_by_path`.
    """
    rasters_by_path: dict[Path, Sequence[Raster] | InputError] = {}
    opened_paths: set[Path] = set()
    member_paths: set[Path] = set()
    for path in sorted(roots_by_path, key=lambda path: path.suffix.lower() != COMPANION_SUFFIX):
        if path in opened_paths or (member_paths and path.resolve() in member_paths):
            continue
        rasters = _open_file(path)
        metadata_path = None if isinstance(rasters, InputError) else rasters[0].metadata_file
        if follows_metadata and metadata_path and metadata_path.is_file():
            roots_by_path.setdefault(metadata_path, roots_by_path[path])
            path = metadata_path
            rasters = rasters_by_path.get(path) or _open_file(path)
        opened_paths.add(path)
        rasters_by_path[path] = rasters
        if not isinstance(rasters, InputError):
            member_paths.update(file.resolve() for raster in rasters for file in raster.files[1:])
        elif path.suffix.lower() == COMPANION_SUFFIX:
            # The files of a dataset that cannot be read must not be segmented individually.
            with suppress(InputError):
                member_paths.update(file.resolve() for file in list_companion_pixel_files(path))
    return rasters_by_path


def _list_sources(
    group: FileGroup, rasters_by_path: RastersByPath, read_options: ReadOptions
) -> list[ImageSource]:
    """Return one source per scene and time point of `group`, or one source with an `error`."""
    source = ImageSource(
        group.name,
        tuple(group.assignments),
        read_options,
        file_grouping=_describe_grouping(group),
        location=group.location,
        metadata_files=group.metadata_files,
    )
    try:
        scenes = _list_scene_parts(group, rasters_by_path)
    except InputError as error:
        return [replace(source, error=error)]
    plate_name = group.name if len({parts[0].raster.well for parts in scenes}) > 1 else ""
    sources: list[ImageSource] = []
    for scene_index, parts in enumerate(scenes):
        raster = parts[0].raster
        # The well in the name of a file with several scenes may be that of the first scene only.
        location = group.location if len(scenes) == 1 else ImageLocation()
        if raster.well:
            location = create_location(group.directory, plate_name, raster.well, raster.site, "")
        id_suffix = f"_s{scene_index}" if len(scenes) > 1 else ""
        sources += split_time_points(
            replace(source, parts=parts, scene_index=scene_index, id_suffix=id_suffix, location=location)
        )
    return sources


def _list_scene_parts(group: FileGroup, rasters_by_path: RastersByPath) -> list[tuple[ImagePart, ...]]:
    has_raw_cycles = group.scheme is None or group.scheme.has_raw_cycles
    parts_by_file = []
    for path, assignment in group.assignments.items():
        rasters = rasters_by_path[path]
        if isinstance(rasters, InputError):
            raise rasters
        alias = assignment.channel or f"{path.parent.name} {get_stem(path)}"
        raw_cycle = assignment.cycle if has_raw_cycles else ""
        parts_by_file.append(
            [ImagePart(raster, group.channel_names.get(path), alias, raw_cycle) for raster in rasters]
        )
    if group.error_message:
        raise InputError(f"{group.first_path}: {group.error_message}.")
    if len(set(map(len, parts_by_file))) > 1:
        raise InputError(
            f"{group.first_path}: the paired files differ in their number of scenes. Pass --pair off."
        )
    return list(zip(*parts_by_file, strict=True))


def _describe_grouping(group: FileGroup) -> str:
    file_count = len(group.assignments)
    if file_count == 1:
        return "one file"
    channel_count = max(len(group.channels), 1)
    dimensions = []
    if channel_count > 1:
        dimensions.append("channel")
    if channel_count < file_count:
        dimensions.append("plane")
    names = f"{group.scheme.name} names" if group.scheme else "names"
    return f"{file_count} files, one per {' and '.join(dimensions)}, by their {names}"


def _assign_ids(
    located_sources: list[tuple[Path, ImageSource]], roots_by_path: dict[Path, Path]
) -> list[ImageSource]:
    """Return the sources of the `(directory, source)` pairs in `located_sources`, with unique ids.

    An id is the path relative to the input, without the extension. Colliding ids successively receive more
    parent directories, the extension, the full file name and a number.
    """
    absolute_paths = [directory.resolve().parts for directory, _ in located_sources]
    common_prefix_length = count_common_prefix(absolute_paths)
    candidates_by_source = []
    for (directory, source), absolute_path in zip(located_sources, absolute_paths, strict=True):
        first_file = source.files[0]
        short_prefix = directory.parts[len(roots_by_path[first_file].parts) :]
        long_prefix = absolute_path[common_prefix_length:]
        image_name = source.id
        if not image_name:
            # The file names consist of channel names only, so the directory name is the image name.
            image_name = absolute_path[-1]
            short_prefix = short_prefix[:-1]
            long_prefix = long_prefix[:-1]
        long_prefix = max(short_prefix, long_prefix, key=len)
        candidate_paths = [
            (*short_prefix, image_name),
            (*long_prefix, image_name),
            (*long_prefix, image_name + first_file.suffix),
            (*long_prefix, first_file.name),
        ]
        candidates_by_source.append(
            ["/".join(map(_sanitize_path_component, path)) + source.id_suffix for path in candidate_paths]
        )

    image_ids = [candidates[0] for candidates in candidates_by_source]
    for attempt in range(1, _ID_CANDIDATE_COUNT + 1):
        id_counts = Counter(map(normalize_name, image_ids))
        for index, candidates in enumerate(candidates_by_source):
            if id_counts[normalize_name(image_ids[index])] > 1:
                image_ids[index] = (
                    candidates[attempt] if attempt < len(candidates) else f"{image_ids[index]}~{index}"
                )
    return [
        replace(source, id=image_id) for (_, source), image_id in zip(located_sources, image_ids, strict=True)
    ]


def _sanitize_path_component(name: str) -> str:
    """Convert `name` to valid UTF-8 that is usable in an output file name."""
    encoded = re.sub(r"[\ud800-\udfff]", "_", name).strip(":\\/").encode()
    sanitized = encoded[:_MAX_ID_COMPONENT_BYTES].decode(errors="ignore")
    return sanitized if sanitized.strip(".") else "_"
