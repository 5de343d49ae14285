"""Count the directories with unknown file names that `inspect` rejects as channels of one field.

    python benchmarks/unknown_names.py [--directory-count N]

The directories are assembled from crops of real images. Those of channels should be rejected, and those of
different fields should not.
"""

import tempfile
from pathlib import Path

import cyclopts
import numpy as np
import tifffile
from common import NUCLEI_DIRECTORY

import nuclens
from nuclens.core.windows import get_central_window
from nuclens.images.discovery import discover_images
from nuclens.images.image import ReadOptions

MULTICHANNEL_PATHS = (
    "cells/codex/images",
    "cells/vectra/images",
    "platforms/imc",
    "platforms/imagexpress",
    "files/qptiff",
    "files/inform",
    "files/fish/her2_tissue",
)
DATASET_NAMES = ("dsb2018", "kromp", "bitdepth", "hnscc")
SIDES_PX = (64, 100, 256)
LAYOUTS = {
    "`a_foo`, `a_bar`": (1, "a_{word}"),
    "`f1_foo`, `f1_bar`, 3 fields": (3, "f{field}_{word}"),
    "`foo_1`, `bar_1`, 3 fields": (3, "{word}_{field}"),
    "`a_1`, `a_2`": (1, "a_{number}"),
    "`f1_1`, `f1_2`, 3 fields": (3, "f{field}_{number}"),
}


def read_channel_pairs():
    """Return the nuclear channel of each multichannel image with each of up to four other channels."""
    pairs = []
    for name in MULTICHANNEL_PATHS:
        channel = 0 if name.startswith("platforms") else None
        for source in discover_images([NUCLEI_DIRECTORY.parent / name], ReadOptions(channel=channel)):
            try:
                with source.open_image() as image:
                    window = get_central_window(image.info.shape, 1024)
                    markers = [plane for plane in image.channels if plane is not image.nuclear]
                    pairs += [np.stack([image.nuclear[window], plane[window]]) for plane in markers[:4]]
            except nuclens.InputError:  # A label image, or a file without channel names.
                continue
    return pairs


def crop_randomly(pixels, side_px, rng):
    row, column = (rng.integers(length - side_px + 1) for length in pixels.shape[-2:])
    return pixels[..., row : row + side_px, column : column + side_px]


def is_rejected(template, fields):
    with tempfile.TemporaryDirectory() as directory:
        for field, planes in enumerate(fields, 1):
            for index, word in enumerate(["foo", "bar"]):
                name = template.format(field=field, word=word, number=index + 1)
                tifffile.imwrite(Path(directory, f"{name}.tif"), planes[index])
        return bool(nuclens.inspect(directory, check_content=False).failures)


def main(directory_count: int = 100):
    rng = np.random.default_rng(0)
    channel_pairs = read_channel_pairs()
    datasets = [
        [tifffile.imread(path) for path in sorted(NUCLEI_DIRECTORY.glob(f"{name}/train/images/*.tif"))[:100]]
        for name in DATASET_NAMES
    ]
    print(
        f"{len(channel_pairs)} pairs of channels. Rejected of {directory_count} directories, at {SIDES_PX} px"
    )
    print("| Names | Channels | Different fields |\n|---|---|---|")
    for description, (field_count, template) in LAYOUTS.items():
        counts = np.zeros((2, len(SIDES_PX)), int)
        for side_index, side_px in enumerate(SIDES_PX):
            pairs = [
                pair for pair in channel_pairs if min(pair.shape[1:]) >= side_px * (1 + (field_count > 1))
            ]
            for index in range(directory_count):
                channels = [
                    crop_randomly(pairs[index % len(pairs)], side_px, rng) for _ in range(field_count)
                ]
                images = [image for image in datasets[index % len(datasets)] if min(image.shape) >= side_px]
                fields = [
                    [crop_randomly(images[image_index], side_px, rng) for image_index in image_indices]
                    for image_indices in rng.choice(len(images), (field_count, 2), replace=False)
                ]
                counts[:, side_index] += is_rejected(template, channels), is_rejected(template, fields)
        print(f"| {description} | " + " | ".join(", ".join(map(str, row)) for row in counts) + " |")


if __name__ == "__main__":
    cyclopts.run(main)
