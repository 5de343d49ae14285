"""The segmenter that applies a classical algorithm to an image of any size."""

from dataclasses import asdict, dataclass, field

import numpy as np

from nuclens.core.array_types import Plane, Window
from nuclens.core.windows import get_window_shape, sort_quasirandomly, split_into_windows
from nuclens.segmentation.base import SegmentationPlan, TileResult
from nuclens.segmentation.classical.algorithms import ClassicalAlgorithm
from nuclens.segmentation.classical.operations import compute_threshold
from nuclens.segmentation.network.diameter_estimation import estimate_diameter, resolve_diameter
from nuclens.segmentation.network.runtime import Network, load_network
from nuclens.segmentation.network.scale import subtract_dark_level

_TILE_PX = 1536
_MAX_SAMPLE_WINDOWS = 16
_THRESHOLD_SAMPLE_SIZE = 100_000
_DARK_LEVEL_QUANTILE = 0.01


@dataclass(frozen=True)
class ClassicalSegmenter:
    """A `Segmenter` that applies a classical algorithm, with the diameter from the size network.

    Attributes
    ----------
    name
        The algorithm's key in `CLASSICAL_ALGORITHMS`.
    algorithm
        The algorithm with its settings.
    worker_count
        The maximum number of threads for the diameter estimate.
    """

    name: str
    algorithm: ClassicalAlgorithm
    worker_count: int = 1
    # A copy from `dataclasses.replace` shares this network, so closing the original frees its buffers.
    _size_network: Network = field(default_factory=lambda: load_network("sizes"), repr=False, compare=False)

    @property
    def identity(self) -> dict[str, str]:
        """The algorithm's name, all of its settings, and the digest of the size network."""
        settings = {name: str(value) for name, value in asdict(self.algorithm).items()}
        return {"method": self.name, **settings, "sizes": self._size_network.digest}

    def create_plan(
        self, plane: Plane, *, diameter_px: float | None = None, pixel_size_um: float | None = None
    ) -> SegmentationPlan:
        """Determine the diameter, the dark level and the threshold from sample windows of `plane`."""
        sample_windows = sort_quasirandomly(split_into_windows(plane.shape, _TILE_PX))
        diameter_estimate = None
        if diameter_px is None or len(sample_windows) > _MAX_SAMPLE_WINDOWS:
            diameter_estimate = estimate_diameter(self._size_network, plane, pixel_size_um, self.worker_count)
            if len(sample_windows) > _MAX_SAMPLE_WINDOWS:
                # A slide may be mostly background, so its threshold is computed from windows with nuclei.
                sample_windows = (
                    diameter_estimate.windows_with_nuclei[:_MAX_SAMPLE_WINDOWS] or sample_windows[:1]
                )
        diameter = resolve_diameter(diameter_px, diameter_estimate)
        resolved_diameter_px = diameter.value or 0
        dark_level = min(_estimate_dark_level(plane, window) for window in sample_windows)
        algorithm = self.algorithm
        threshold = 0.0
        if resolved_diameter_px:
            samples = [
                algorithm.preprocess_image(
                    subtract_dark_level(plane[window], dark_level), resolved_diameter_px
                )
                for window in sample_windows
            ]
            stride = max(int(np.sqrt(sum(sample.size for sample in samples) / _THRESHOLD_SAMPLE_SIZE)), 1)
            sampled_intensities = np.concatenate([sample[::stride, ::stride].ravel() for sample in samples])
            threshold = algorithm.correction * compute_threshold(sampled_intensities, algorithm.threshold)
            algorithm = algorithm.fit_to_samples(samples, threshold, resolved_diameter_px)

        def segment_window(window: Window) -> TileResult:
            if threshold <= 0:  # The image has no nuclei, and thresholding would turn noise into objects.
                return TileResult(np.zeros(get_window_shape(window), np.int32))
            image = subtract_dark_level(plane[window], dark_level)
            return TileResult(algorithm.segment_image(image, threshold, resolved_diameter_px))

        halo_px = round((algorithm.largest + 1) * resolved_diameter_px)
        return SegmentationPlan(
            segment_window,
            diameter,
            _TILE_PX,
            halo_px,
            grid_px=1,
            release_memory=self._size_network.release_memory,
        )

    def close(self) -> None:
        """Free the inference buffers of the size network."""
        self._size_network.release_memory()


def _estimate_dark_level(plane: Plane, window: Window) -> float:
    pixels = plane[window][::3, ::3]
    finite_intensities = pixels[np.isfinite(pixels)]
    return float(np.quantile(finite_intensities, _DARK_LEVEL_QUANTILE)) if finite_intensities.size else np.inf
