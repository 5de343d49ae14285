"""Compare spot detection F1 and CPU time with big-fish and U-FISH on the same inputs, on one thread.

    python benchmarks/spots.py PYTHON [--spotlearn]

PYTHON is an interpreter with `big-fish`, `ufish` and `onnxruntime` installed. The peers' spots outside nuclei
are discarded. big-fish receives the spot sigma, and is scored with its automatic threshold and with the best
one according to the ground truth. `spotlearn` is a test set, so it is scored only on request.
"""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import cyclopts
import numpy as np
from common import NUCLEI_DIRECTORY, PEERS_DIRECTORY, describe_machine, read_fish_backgrounds, start_worker
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist

from nuclens import simulate_tissue
from nuclens.core.windows import get_full_window
from nuclens.gene_position.channel_windows import read_channel_window
from nuclens.gene_position.settings import SpotDetectionSettings
from nuclens.gene_position.spot_candidates import find_candidates
from nuclens.gene_position.spot_classification import classify_spots
from nuclens.gene_position.spot_columns import select_signals
from nuclens.gene_position.spot_model import estimate_spot_model
from nuclens.gene_position.z_stacks import locate_along_z, project_stack
from nuclens.gene_position.zones import index_zones, measure_areas
from nuclens.simulation.fish import simulate_probe
from nuclens.simulation.fish_artifacts import FishConditions, simulate_fish_image

SIGMA_PX = 1.5
MAX_MATCH_DISTANCE_PX = 3
RESPONSE_COLUMN = 2
"""The index of the filter response in the big-fish worker's output columns (x, y, response)."""
ROUND_COUNT = 2
MAX_REPEATED_UFISH_PIXELS = 100_000
"""U-FISH takes seconds for a larger image, so it is timed only once."""


def detect_spots(labels, stack):
    """Return the (x, y) of each signal. These are the steps of `fish` that correspond to the peers' task."""
    settings = SpotDetectionSettings()
    zones = index_zones(labels)
    areas = measure_areas(zones, slice(None))
    pixels = read_channel_window(stack, get_full_window(labels.shape))
    candidates = find_candidates(
        project_stack(pixels.stack),
        zones,
        pixels.is_saturated,
        min_snr=settings.threshold,
        min_noise=pixels.min_noise,
        is_projection=len(stack) > 1,
    )
    candidates = locate_along_z(candidates, pixels.stack, settings.threshold)
    candidates["outline_offset_px"] = np.zeros(len(candidates["label"]))
    spots, _ = classify_spots(candidates, estimate_spot_model(candidates, areas, None), areas, settings)
    signals = select_signals(spots)
    return np.column_stack([signals["x_px"], signals["y_px"]])


def count_point_matches(true_points, detected_points):
    true_positives = (
        (
            maximum_bipartite_matching(
                csr_array(cdist(detected_points, true_points) <= MAX_MATCH_DISTANCE_PX)
            )
            >= 0
        ).sum()
        if len(detected_points)
        else 0
    )
    return true_positives, len(detected_points) - true_positives, len(true_points) - true_positives


def count_component_matches(components, detected_points):
    component_ids = components[
        tuple(np.rint(detected_points[:, ::-1]).astype(int).clip(0, len(components) - 1).T)
    ]
    true_positives = len(np.unique(component_ids[component_ids > 0]))
    return true_positives, (component_ids == 0).sum(), components.max() - true_positives


def simulate_cases(diameter_px, plane_count, image_count):
    for seed in range(100, 100 + image_count):
        labels = simulate_tissue((1024, 1024), diameter_px=diameter_px, scene="tumour", seed=seed).labels
        probe = simulate_probe(labels, snr=5, sigma_px=SIGMA_PX, planes=plane_count, seed=seed)
        yield labels, probe.stack, partial(count_point_matches, probe.spots[["x_px", "y_px"]].to_numpy())


def simulate_artifact_cases():
    conditions = FishConditions(snr=8, sigma_px=SIGMA_PX, specks=1, hot_pixel_fraction=1e-4)
    for seed, tissue in enumerate(read_fish_backgrounds("real", 3)):
        image = simulate_fish_image(tissue, {"G": 0.5}, conditions, seed)
        yield (
            tissue.labels,
            image.channels["G"][None],
            partial(count_point_matches, image.spots[["x_px", "y_px"]].to_numpy()),
        )


def read_spotlearn():
    images, masks = map(np.load, sorted((NUCLEI_DIRECTORY.parent / "files/fish/spotlearn").glob("*.npy")))
    for image, mask in zip(images, masks, strict=True):
        yield (
            (image > 0).astype(np.uint8),
            image[None],
            partial(count_component_matches, ndimage.label(mask)[0]),
        )


def compute_f1(match_counts):
    true_positives, false_positives, false_negatives = np.sum(match_counts, axis=0)
    return 2 * true_positives / (2 * true_positives + false_positives + false_negatives)


def find_best_f1(bigfish_maxima, true_count):
    """Return big-fish's F1 at the best of 60 thresholds, given each image's matcher and local maxima."""
    responses = np.sort(np.concatenate([points[:, RESPONSE_COLUMN] for _, points in bigfish_maxima]))
    thresholds = np.unique(responses[-np.linspace(true_count / 2, 2 * true_count, 60).astype(int)])
    return max(
        compute_f1(
            [
                count_matches(points[points[:, RESPONSE_COLUMN] >= threshold, :2])
                for count_matches, points in bigfish_maxima
            ]
        )
        for threshold in thresholds
    )


def compare_detectors(cases, request_bigfish, request_ufish, directory):
    match_counts = {"nuclens": [], "ufish": [], "bigfish": []}
    bigfish_maxima = []
    times_s = []
    for labels, stack, count_matches in cases:
        np.save(directory / "in.npy", stack.squeeze())
        labels = labels.astype(np.uint32)
        round_times_s = []
        for round_index in range(ROUND_COUNT):
            response = request_bigfish(directory / "in.npy", SIGMA_PX, directory / "bigfish.npy")
            threshold, bigfish_s = map(float, response.split())
            if len(stack) > 1:  # U-FISH's 3D mode takes a minute for this input, and does not suit it.
                np.save(directory / "ufish.npy", np.empty((0, 2)))
                ufish_s = np.nan
            elif round_index == 0 or stack.size < MAX_REPEATED_UFISH_PIXELS:
                ufish_s = float(request_ufish(directory / "in.npy", directory / "ufish.npy"))
            start_time_s = time.thread_time()
            points = detect_spots(labels, stack)
            round_times_s.append((time.thread_time() - start_time_s, bigfish_s, ufish_s))
        times_s.append(np.min(round_times_s, axis=0))
        is_nuclear = ndimage.binary_dilation(labels, iterations=2)
        ufish_points, bigfish_points = (
            peer_points[is_nuclear[*peer_points[:, 1::-1].astype(int).T]]
            for peer_points in (np.load(directory / f"{name}.npy") for name in ("ufish", "bigfish"))
        )
        match_counts["nuclens"].append(count_matches(points))
        match_counts["ufish"].append(count_matches(ufish_points))
        match_counts["bigfish"].append(
            count_matches(bigfish_points[bigfish_points[:, RESPONSE_COLUMN] > threshold, :2])
        )
        bigfish_maxima.append((count_matches, bigfish_points))
    true_positives, _, false_negatives = np.sum(match_counts["nuclens"], axis=0)
    true_count = true_positives + false_negatives
    scores = [*map(compute_f1, match_counts.values()), find_best_f1(bigfish_maxima, true_count)]
    nuclens_s, bigfish_s, ufish_s = np.mean(times_s, axis=0)
    if np.isnan(ufish_s):
        scores[1] = np.nan
    return (
        f"{true_count:,} | {' | '.join(f'{score:.3f}' for score in scores)} | {1e3 * nuclens_s:.3g} | "
        f"{ufish_s / nuclens_s:.1f} | {bigfish_s / nuclens_s:.1f}"
    )


def main(python: Path, spotlearn: bool = False):
    cv2.setNumThreads(1)
    print(describe_machine())
    print(
        "| Set | Spots | nuclens | U-FISH | big-fish, automatic | big-fish, best | ms an image "
        "| Speed over U-FISH | Speed over big-fish |"
    )
    print("|---" * 9 + "|")
    datasets = {
        "Simulated, nuclei of 100 px, 2D": simulate_cases(100, 1, 2),
        "Simulated, nuclei of 100 px, 9 planes": simulate_cases(100, 9, 1),
        "Simulated, nuclei of 50 px, 2D": simulate_cases(50, 1, 2),
        "Simulated with specks, in real outlines of 34 px": simulate_artifact_cases(),
    }
    if spotlearn:
        datasets["`spotlearn`"] = read_spotlearn()
    with (
        start_worker(python, PEERS_DIRECTORY / "bigfish_worker.py") as request_bigfish,
        start_worker(python, PEERS_DIRECTORY / "ufish_worker.py") as request_ufish,
        TemporaryDirectory() as directory,
    ):
        for name, cases in datasets.items():
            print(
                f"| {name} | {compare_detectors(cases, request_bigfish, request_ufish, Path(directory))} |",
                flush=True,
            )


if __name__ == "__main__":
    cyclopts.run(main)
