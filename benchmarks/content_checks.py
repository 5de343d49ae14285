"""Count the images that the checks of image content reject.

    python benchmarks/content_checks.py [--stride N]

The thresholds were chosen on these images: the `train` and `val` splits of the four training datasets. Every
row but the first is simulated from them.
"""

import cyclopts
import numpy as np
import tifffile
from common import NUCLEI_DIRECTORY
from scipy import ndimage

from nuclens.images.dark_object_detection import has_dark_objects
from nuclens.images.label_image_detection import is_mask

DATASET_NAMES = ("dsb2018", "kromp", "bitdepth", "hnscc")
HAEMATOXYLIN_ABSORBANCE = np.array([0.65, 0.70, 0.29])
EOSIN_ABSORBANCE = np.array([0.07, 0.99, 0.11])


def simulate_grey_he(signal, rng):
    """Stain `signal` with haematoxylin and a random field with eosin, using Ruifrok's stain vectors."""
    eosin = (8 * ndimage.gaussian_filter(rng.normal(size=signal.shape), 6) + 0.5).clip(0, 1)
    haematoxylin = ndimage.gaussian_filter(signal, 1)
    absorbance = (
        1.3 * haematoxylin[..., None] * HAEMATOXYLIN_ABSORBANCE + 0.6 * eosin[..., None] * EOSIN_ABSORBANCE
    )
    return (255 * np.exp(-absorbance)).mean(axis=2).astype(np.uint8)


def create_variants(image, labels, rng):
    signal = (image - image.min()) / (np.quantile(image, 0.999) - image.min())
    return {
        "Fluorescence": image,
        "Crop of 128 px": image[:128, :128],
        "70% of the nuclear pixels saturated": image.clip(None, np.quantile(image[labels > 0], 0.3)),
        "95% of the nuclear pixels saturated": image.clip(None, np.quantile(image[labels > 0], 0.05)),
        "Two counts per pixel": rng.poisson(2 * signal),
        "Background of 10 times the signal": rng.poisson(30 * signal + 300),
        "Inverted": image.max() - image,
        "Inverted, with a saturated background": image.max()
        - image.clip(np.quantile(image[labels == 0], 0.7)),
        "Grey H&E": simulate_grey_he(signal, rng),
        "Binary mask": 255 * (labels > 0),
    }


def main(stride: int = 1):
    rng = np.random.default_rng(0)
    paths = [
        path
        for name in DATASET_NAMES
        for split in ("train", "val")
        for path in sorted((NUCLEI_DIRECTORY / name / split / "images").glob("*.tif"))
    ][::stride]
    rejection_counts = {}
    for path in paths:
        image = tifffile.imread(path)
        labels = tifffile.imread(path.parents[1] / "labels" / path.name)
        for name, pixels in create_variants(image, labels, rng).items():
            is_rejected = is_mask(pixels[::3]) or has_dark_objects(pixels)
            rejection_counts[name] = rejection_counts.get(name, 0) + is_rejected
    print(f"| Of {len(paths)} images | Rejected |\n|---|---|")
    for name, count in rejection_counts.items():
        print(f"| {name} | {count} |")


if __name__ == "__main__":
    cyclopts.run(main)
