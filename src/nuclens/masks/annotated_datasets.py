"""Annotated datasets in the layout `DATASET/SPLIT/{images,labels}/NAME.tif`."""

from collections.abc import Iterator
from pathlib import Path

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.errors import UsageError
from nuclens.io.readers.tiff import read_first_series


def read_annotated_split(split_directory: Path) -> Iterator[tuple[str, Array, LabelArray]]:
    """Yield the name, nuclear channel and labels of every image in `split_directory`, sorted by name.

    Raises
    ------
    UsageError
        If the `images` subdirectory contains no `.tif` file.
    """
    image_directory = split_directory / "images"
    paths = sorted(image_directory.glob("*.tif"))
    if not paths:
        raise UsageError(
            f"{image_directory} contains no .tif files. Pass the directory of the annotated datasets."
        )
    for path in paths:
        yield path.stem, read_first_series(path), read_first_series(split_directory / "labels" / path.name)
