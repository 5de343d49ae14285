"""Run StarDist 2D for each line "image<TAB>labels", and print the elapsed time in seconds.

The weights are untrained, which does not affect the inference time. The model detects no objects, so
non-maximum suppression and rendering are timed on ideal maps that are precomputed from the true labels.
"""

import sys
import time
from contextlib import redirect_stdout
from functools import cache

import tifffile
from csbdeep.utils import normalize
from stardist import edt_prob, star_dist
from stardist.models import Config2D, StarDist2D


@cache
def load_inputs(image_path, labels_path):
    labels = tifffile.imread(labels_path)
    return tifffile.imread(image_path), edt_prob(labels)[::2, ::2], star_dist(labels, 32)[::2, ::2]


def segment_image(image, probability, distances):
    model.predict(normalize(image, 1, 99.8))
    labels, _ = model._instances_from_prediction(
        image.shape, probability, distances, prob_thresh=0.479, nms_thresh=0.3
    )
    if not labels.any():
        raise RuntimeError("StarDist returned no objects, so the timing is not valid")


with redirect_stdout(sys.stderr):
    model = StarDist2D(Config2D(n_rays=32, grid=(2, 2)), basedir=None)
for line in sys.stdin:
    with redirect_stdout(sys.stderr):
        inputs = load_inputs(*line.rstrip("\n").split("\t"))
        start_time = time.perf_counter()
        segment_image(*inputs)
    print(time.perf_counter() - start_time, flush=True)
