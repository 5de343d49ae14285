"""Discovery of mask files and their assignment to images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from nuclens.core.errors import InputError, UsageError
from nuclens.images.channels import find_nuclear_channels
from nuclens.images.discovery import ImageSource
from nuclens.images.name_matching import NameIndex, strip_mask_affixes
from nuclens.io.files import find_files, get_format_suffix, is_zarr, strip_extension
from nuclens.io.output_layout import EXPORT_FILE, RUN_FILE
from nuclens.masks.reader import MASK_SUFFIXES
from nuclens.masks.xenium_boundaries import BOUNDARY_SUFFIX, is_boundary_table


def list_masks(mask_path: Path, image_paths: Iterable[Path] = ()) -> list[tuple[str, Path]]:
    """List the name and path of every mask under `mask_path`.

    Parameters
    ----------
    mask_path
        A mask file, a directory of masks, or a run directory, whose label images are listed.
    image_paths
        Intensity images to exclude, since they may be in the same directory.

    Raises
    ------
    UsageError
        If there is no mask, or if the nuclear labels of an OME-Zarr image are ambiguous.
    """
    if (mask_path / RUN_FILE).exists():
        mask_path /= "labels"
    excluded_paths = {path.resolve() for path in image_paths}
    masks = [
        (strip_extension(path.relative_to(root).as_posix()), _resolve_zarr_labels(path))
        for path, root in find_files([mask_path], MASK_SUFFIXES).items()
        if path.resolve() not in excluded_paths
        and path.name != EXPORT_FILE
        # Other tools store their measurements as Parquet files beside the masks.
        and (path == mask_path or get_format_suffix(path) != BOUNDARY_SUFFIX or is_boundary_table(path))
    ]
    if not masks:
        raise UsageError(
            f"{mask_path} contains no mask file. The formats are TIFF, PNG, npy, ROI, GeoJSON and Parquet."
        )
    # Cellpose writes a pickled `_seg.npy` file in addition to the mask image.
    non_npy_names = {strip_mask_affixes(name) for name, path in masks if path.suffix != ".npy"}
    return [
        (name, path)
        for name, path in masks
        if not (path.name.endswith("_seg.npy") and strip_mask_affixes(name) in non_npy_names)
    ]


def _resolve_zarr_labels(path: Path) -> Path:
    """Return the only label group or the nuclear label group of an OME-Zarr image, or else `path`."""
    label_groups = sorted(group for group in path.glob("labels/*") if group.is_dir()) if path.is_dir() else []
    if not label_groups:
        return path
    if len(label_groups) == 1:
        return label_groups[0]
    group_names = [group.name for group in label_groups]
    nuclear_indices = find_nuclear_channels(group_names)
    if len(nuclear_indices) != 1:
        raise UsageError(
            f"{path} has the labels {', '.join(group_names)}. Pass the directory of one of them."
        )
    return label_groups[nuclear_indices[0]]


def get_unique_mask(paths: list[Path], name: str, directory: Path) -> Path:
    """Return the single mask in `paths`, or raise `InputError` that names `name` and `directory`."""
    if not paths:
        raise InputError(f"{name}: {directory} has no mask of that name. Name each mask after its image.")
    if len(paths) > 1:
        raise InputError(f"{name}: both {paths[0]} and {paths[1].name} match this image. Remove one.")
    return paths[0]


def check_mask_shape(
    path: Path, shape: tuple[int, ...], expected_shape: tuple[int, ...], shape_source: str
) -> None:
    """Raise `InputError` unless `shape` equals `expected_shape`. The message cites `shape_source`."""
    if shape != expected_shape:
        raise InputError(
            f"{path}: the size is {shape[1]} x {shape[0]} px; expected {expected_shape[1]} x "
            f"{expected_shape[0]} px ({shape_source}). Export the file at full size. "
            "The ground truth of a crop requires a name suffix such as _x100_y200."
        )


class MaskDirectory:
    """The assignment of the masks under `mask_path` to the images `sources`.

    A mask belongs to one image, or is a stack for the time points of one scene. If there is only one scene
    and `mask_path` is a single mask, their names need not match.

    Attributes
    ----------
    unmatched_paths : list of Path
        The masks that match no image.
    """

    def __init__(self, mask_path: Path, sources: Sequence[ImageSource]) -> None:
        masks = list_masks(mask_path, (path for source in sources for path in source.files))
        index = NameIndex(masks)
        self._mask_path = mask_path
        self._sources_by_id = {source.id: source for source in sources}
        self._time_counts = Counter(source.scene_key for source in sources)
        self._paths_by_id: dict[str, list[Path]] = {}
        self._sources_by_path: dict[Path, list[ImageSource]] = {}
        is_explicit_pair = len(self._time_counts) == 1 and (mask_path.is_file() or is_zarr(mask_path))
        fallback_paths = [path for _, path in masks] if is_explicit_pair else []
        for source in sources:
            paths = index.find_items_for_image(source) or fallback_paths
            self._paths_by_id[source.id] = paths
            for path in paths:
                self._sources_by_path.setdefault(path, []).append(source)
        self.unmatched_paths = [path for _, path in masks if path not in self._sources_by_path]

    def find_mask(self, image_id: str) -> tuple[Path, tuple[int, int] | None]:
        """Find the mask of an image.

        Returns
        -------
        path : Path
            The mask file.
        time_point : tuple of int or None
            The time index and the number of time points, if several time points use the file.

        Raises
        ------
        InputError
            If the image does not have exactly one mask, or if the mask also matches another scene.
        """
        path = get_unique_mask(self._paths_by_id[image_id], image_id, self._mask_path)
        source = self._sources_by_id[image_id]
        matching_sources = self._sources_by_path[path]
        for other_source in matching_sources:
            if other_source.scene_key != source.scene_key:
                first_id, second_id = sorted([source.id, other_source.id])
                raise InputError(
                    f"{path} matches both {first_id} and {second_id}. Name each mask after its image id."
                )
        if len(matching_sources) == 1:
            return path, None
        return path, (source.time_index, self._time_counts[source.scene_key])
