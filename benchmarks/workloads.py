"""Input generators for the timing benchmarks, which write to the `images` and `masks` subdirectories."""

import os
from itertools import product

import cv2
import numpy as np
import tifffile
from common import NUCLEI_DIRECTORY

from nuclens.io.writers.ome_tiff import write_ome_tiff
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.simulation.fish import simulate_study

TILE_PX = 512


def make_slide(path, side_px, channel_count):
    """Write a slide of noise with a central tissue disk of 75% of its area. 25% of tissue tiles are dense."""
    images_per_dataset = [
        [image for _, image, _ in read_annotated_split(NUCLEI_DIRECTORY / dataset_name / "train")]
        for dataset_name in ("polyps", "hnscc")
    ]
    images_per_dataset = [
        [(200 + image * (3000 / np.quantile(image, 0.99))).astype(np.uint16) for image in dataset_images]
        for dataset_images in images_per_dataset
    ]
    background = np.random.default_rng(0).poisson(200, (2 * TILE_PX, 2 * TILE_PX)).astype(np.uint16)

    def generate_tiles(tile_stride):
        for channel, top, left in product(
            range(channel_count), *[range(0, side_px, TILE_PX * tile_stride)] * 2
        ):
            rng = np.random.default_rng([top, left])
            dataset_images = images_per_dataset[rng.random() > 0.25]
            is_tissue = (
                np.hypot(top + TILE_PX / 2 - side_px / 2, left + TILE_PX / 2 - side_px / 2) < 0.49 * side_px
            )
            field = dataset_images[rng.integers(len(dataset_images))] if is_tissue else background
            y, x = (rng.integers(length - TILE_PX + 1) for length in field.shape)
            yield np.rot90(field[y : y + TILE_PX, x : x + TILE_PX], channel) // (1 + channel)

    channel_names = ["DAPI", *(f"CD{index}" for index in range(1, channel_count))]
    metadata = {"axes": "CYX", "Channel": {"Name": channel_names}, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tiff_options = {
        "dtype": np.uint16,
        "tile": (TILE_PX, TILE_PX),
        "compression": "zlib",
        "compressionargs": {"level": 1},
    }
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        tiff.write(
            generate_tiles(1),
            shape=(channel_count, side_px, side_px),
            subifds=1,
            metadata=metadata,
            **tiff_options,
        )
        # The reduced-resolution pyramid level is never read. It is written so that the reader has to skip it.
        tiff.write(
            generate_tiles(8),
            shape=(channel_count, side_px // 8, side_px // 8),
            subfiletype=1,
            **tiff_options,
        )


def make_fields(directory, field_count):
    """Write `field_count` 256 px crops and their masks, cycling through five real datasets."""
    datasets = [
        [
            (image, labels)
            for _, image, labels in read_annotated_split(NUCLEI_DIRECTORY / dataset_name / "train")
            if min(image.shape) >= 256
        ]
        for dataset_name in ("polyps", "hnscc", "dsb2018", "bitdepth", "intestine")
    ]
    rng = np.random.default_rng(0)
    for index in range(field_count):
        dataset_images = datasets[index % len(datasets)]
        image_and_labels = dataset_images[rng.integers(len(dataset_images))]
        y, x = (rng.integers(length - 255) for length in image_and_labels[0].shape)
        for subdirectory, pixels in zip(("images", "masks"), image_and_labels, strict=True):
            tifffile.imwrite(directory / subdirectory / f"{index}.tif", pixels[y : y + 256, x : x + 256])


def make_channels(directory, megapixels):
    """Write one 40-channel image whose area is `megapixels`."""
    image = next(read_annotated_split(NUCLEI_DIRECTORY / "hnscc/train"))[1]
    field = _pad_to_megapixels(image, megapixels).astype(np.uint16) * 16
    channels = np.stack([np.rot90(field, index) for index in range(40)])
    write_ome_tiff(
        directory / "images/field.ome.tif", channels, ["DAPI", *(f"CD{index}" for index in range(1, 40))], 0.5
    )


def make_tissue(directory, tiles_per_side):
    """Write one square two-channel slide with `tiles_per_side` tiles along each axis."""
    make_slide(directory / "images/slide.ome.tif", tiles_per_side * TILE_PX, 2)


def make_large_nuclei(directory, megapixels):
    """Write a real tissue image that is upscaled to a nucleus diameter of about 100 px."""
    _, image, labels = next(read_annotated_split(NUCLEI_DIRECTORY / "hnscc/train"))
    scale_factor = 100 / np.sqrt(4 / np.pi * np.median(np.bincount(labels.ravel())[1:]))
    upscaled_image = cv2.resize(image, None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_CUBIC)
    tifffile.imwrite(directory / "images/field.tif", _pad_to_megapixels(upscaled_image, megapixels))


def make_stacks(directory, stack_count):
    """Write `stack_count` hard links, 5 per patient, to four simulated two-probe stacks.

    The stacks have the same size as in the ranking paper.
    """
    shifts = {"A": 0.1, "B": 0.0}
    csv_lines = ["image,patient,group"]
    for index, sample in enumerate(
        simulate_study(shifts, patients_per_group=2, shape=(1024, 1024), diameter_px=100, planes=9)
    ):
        channels = np.broadcast_arrays(
            sample.tissue.image, *(probe.stack for probe in sample.probes.values())
        )
        write_ome_tiff(directory / f"{index}.ome.tif", np.stack(channels), ["DAPI", *shifts], 0.074)
    for index in range(stack_count):
        is_tumor = index // 5 % 2
        os.link(directory / f"{2 * is_tumor + index % 2}.ome.tif", directory / "images" / f"{index}.ome.tif")
        csv_lines.append(f"{index},P{index // 5},{'tumour' if is_tumor else 'normal'}")
    (directory / "samples.csv").write_text("\n".join(csv_lines))


def make_rows(directory, nucleus_count):
    """Write an image and a mask with about `nucleus_count` disks of 9 px diameter on a grid."""
    grid_size = round(nucleus_count**0.5)
    rng = np.random.default_rng(0)
    disk = np.hypot(*np.ogrid[-6:6, -6:6]) < 4.6
    labels = np.kron(np.arange(1, grid_size**2 + 1, dtype=np.uint32).reshape(grid_size, grid_size), disk)
    image = rng.integers(20, 40, labels.shape, np.uint8) + np.uint8(100) * (labels > 0)
    for subdirectory, pixels in [("images", image), ("masks", labels)]:
        tifffile.imwrite(
            directory / subdirectory / "grid.tif", pixels, tile=(TILE_PX, TILE_PX), compression="zstd"
        )


def _pad_to_megapixels(image, megapixels):
    side_px = round(1000 * megapixels**0.5)
    return np.pad(image, [(0, max(side_px - length, 0)) for length in image.shape], "symmetric")[
        :side_px, :side_px
    ]
