"""Locate the image files of a run, and verify that they match its stored labels."""

import os
import threading
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from nuclens.core.errors import InputError
from nuclens.core.sequences import count_common_prefix
from nuclens.images.discovery import ImageSource, open_stored_sources
from nuclens.images.image import Image, ReadOptions
from nuclens.io.files import find_files
from nuclens.io.hashing import PartialHasher
from nuclens.io.readers import IMAGE_SUFFIXES
from nuclens.io.readers.raster import translate_read_errors
from nuclens.runs.manifest import ProcessedImage, Stage
from nuclens.runs.migrations import infer_file_channels
from nuclens.runs.stage_cache import compute_cache_key, hash_plane

_REMEDY = "If the images have moved, pass their location to --images."


class ImageChangedError(InputError):
    """An image exists, but its nuclear channel is no longer the one that was segmented."""


class ImageLocator:
    """Locates and opens the images of a run lazily. It is thread-safe.

    An image is assembled from its record, not discovered again, so it is read as when it was segmented.

    Parameters
    ----------
    read_options
        The options with which the run read the images.
    search_paths
        Paths to search for relocated images.
    known_sources
        The image sources of a run that this process has just created, which need no verification.
    """

    def __init__(
        self,
        read_options: ReadOptions,
        *,
        search_paths: Sequence[Path] = (),
        known_sources: Sequence[ImageSource] = (),
    ) -> None:
        self._read_options = read_options
        self._search_paths = search_paths
        self._sources = {source.id: source for source in known_sources}
        self._hash_file = PartialHasher()
        self._lock = threading.Lock()
        self._open_sources = cache(self._index_sources)

    def open_image(self, image: ProcessedImage) -> Image:
        """Return the pixels of `image`, or raise `InputError` if its files are missing or have changed."""
        opened_image = self._get_source(image).open_image(image.nuclear_channel)
        if len(opened_image.channels) != len(image.channel_names):
            raise _create_changed_error(image)
        return opened_image.with_info(
            id=image.id, channel_names=image.channel_names, pixel_size_um=image.pixel_size_um
        )

    def relocate_record(self, image: ProcessedImage) -> ProcessedImage:
        """Return `image` with the current paths of its files."""
        files = tuple(path.absolute() for path in self._get_source(image).files)
        return image.model_copy(update={"files": files})

    def refresh_record(self, image: ProcessedImage) -> ProcessedImage:
        """Return `image` with its current file hashes, dropping its measurements if they changed.

        A modified file is accepted only if its nuclear channel is unchanged, but its marker channels may
        differ.
        """
        source = self._get_source(image)
        mtime_hash = hash_source_mtimes(source, self._hash_file)
        if mtime_hash == image.mtime_hash:
            return image
        return image.without_stages([Stage.MEASURE, Stage.CORRECTED_MEASURE]).model_copy(
            update={"mtime_hash": mtime_hash, "partial_hashes": hash_source_files(source, self._hash_file)}
        )

    def _get_source(self, image: ProcessedImage) -> ImageSource:
        with self._lock:
            if image.id not in self._sources:
                self._sources[image.id] = self._find_source(image)
            return self._sources[image.id]

    def _find_source(self, image: ProcessedImage) -> ImageSource:
        file_lists = [files for files in self._list_locations(image) if all(path.exists() for path in files)]
        if not file_lists:
            missing_path = next((path for path in image.files if not path.exists()), image.files[0])
            searched_paths = ", ".join(map(str, self._search_paths))
            cause = f"is not in {searched_paths}" if searched_paths else "no longer exists"
            raise InputError(f"{missing_path} {cause}. {_REMEDY}")
        file_channels = image.file_channels
        if file_channels is None:
            file_channels = infer_file_channels(image, self._read_options.pair)
        errors = []
        for files in file_lists:
            sources = self._open_sources(files, file_channels)
            # An unreadable file has one source, without a suffix.
            source = sources.get(image.id_suffix) or sources.get("")
            if source and source.error:
                errors.append(source.error)
            elif source and source.id_suffix == image.id_suffix and self._matches_labels(source, image):
                return source
        raise errors[0] if errors else _create_changed_error(image)

    def _list_locations(self, image: ProcessedImage) -> list[tuple[Path, ...]]:
        """Return the possible paths of the files of `image`, from the most similar to the recorded ones."""
        if not self._search_paths:
            return [image.files]
        first_path = image.files[0]
        relative_paths = [os.path.relpath(path, first_path.parent) for path in image.files]
        candidates = sorted(
            self._paths_by_name.get(first_path.name, []),
            key=lambda path: count_common_prefix([path.parts[::-1], first_path.parts[::-1]]),
            reverse=True,
        )
        return [
            tuple(Path(os.path.normpath(candidate.parent / path)) for path in relative_paths)
            for candidate in candidates
        ]

    def _index_sources(
        self, files: tuple[Path, ...], file_channels: tuple[str, ...]
    ) -> dict[str, ImageSource]:
        return {
            source.id_suffix: source
            for source in open_stored_sources(files, file_channels, self._read_options)
        }

    def _matches_labels(self, source: ImageSource, image: ProcessedImage) -> bool:
        """Return whether `source` still has the nuclear channel that was segmented."""
        if hash_source_mtimes(source, self._hash_file) == image.mtime_hash:
            return True
        if image.nuclear_checksum is None:
            # Format version 1 has no checksum. `update_spots` verifies the pixels of the nuclei instead.
            return hash_source_files(source, self._hash_file) == image.partial_hashes
        with source.open_image(image.nuclear_channel) as candidate:
            info = candidate.info
            if len(info.channel_names) != len(image.channel_names):
                return False
            # An instrument's metadata files are not read again, so their names and calibration are absent.
            has_same_names = len(info.channel_names) == 1 or info.channel_names == image.channel_names
            pixel_sizes_um = {info.pixel_size_um.value, image.pixel_size_um.value} - {None}
            return (
                has_same_names
                and (len(pixel_sizes_um) <= 1 or bool(image.location.well))
                and hash_plane(candidate.nuclear) == image.nuclear_checksum
            )

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        """The absolute paths of the image files in the search paths, by file name."""
        paths_by_name: dict[str, list[Path]] = {}
        for path in find_files(self._search_paths, IMAGE_SUFFIXES):
            paths_by_name.setdefault(path.name, []).append(path.absolute())
        return paths_by_name


def _create_changed_error(image: ProcessedImage) -> ImageChangedError:
    return ImageChangedError(
        f"{image.files[0]} has changed since it was segmented. Segment it again. {_REMEDY}"
    )


def hash_source_files(source: ImageSource, hash_file: PartialHasher) -> tuple[str, ...]:
    """Return the partial hash (size and sampled bytes, but no mtime) of each file of `source`."""
    with translate_read_errors(source.files[0]):
        return tuple(hash_file(path, include_mtime=False) for path in source.files)


def hash_source_mtimes(source: ImageSource, hash_file: PartialHasher) -> str:
    """Return one hash of the modification time, size and sampled bytes of all files of `source`."""
    with translate_read_errors(source.files[0]):
        return compute_cache_key({"files": [hash_file(path) for path in _list_data_files(source)]})


def _list_data_files(source: ImageSource) -> list[Path]:
    """Return the resolved paths of all files of `source`, including an OME-TIFF's other pixel files."""
    paths = [*source.files, *(path for part in source.parts for path in part.raster.files)]
    return list(dict.fromkeys(path.resolve() for path in paths))
