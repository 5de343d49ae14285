"""The default segmenter, which estimates the nuclear diameter and runs the outline network at that scale."""

import math
from pathlib import Path

from nuclens.core.array_types import Plane
from nuclens.core.errors import UsageError
from nuclens.core.filters import fill_no_data
from nuclens.core.windows import get_window_shape, split_into_windows
from nuclens.segmentation.base import SegmentationPlan
from nuclens.segmentation.network.diameter_estimation import estimate_diameter, resolve_diameter
from nuclens.segmentation.network.inference import HALO_BLOCKS, MAX_TILE_PX, WindowSegmenter
from nuclens.segmentation.network.model_format import METHOD_KEY
from nuclens.segmentation.network.normalization import BLOCK_PX
from nuclens.segmentation.network.object_merging import create_empty_result
from nuclens.segmentation.network.presets import DEFAULT_METHOD, NETWORK_PRESETS
from nuclens.segmentation.network.runtime import WEIGHTS_DIRECTORY, Network, load_network
from nuclens.segmentation.network.scale import choose_grid_size
from nuclens.segmentation.network.second_passes import MultipassSegmenter
from nuclens.segmentation.tiling import count_concurrent_tiles

_TILE_BLOCKS = 96
"""The tile side length, in blocks. 128 would save 9% on large images (less halo), but use more memory."""
_SLIDE_TILE_BLOCKS = 68
"""The tile side length for a slide, in blocks. Four concurrent tiles of this size fit in 2 GB of memory."""
_MAX_LARGE_TILE_COUNT = 9
"""The maximum number of tiles of `_TILE_BLOCKS`. A larger image uses `_SLIDE_TILE_BLOCKS`."""
_MIN_SMALL_DIAMETER_PX = 7
"""The fine scale is not adapted to smaller nuclei than this, because upsampling adds no detail."""
_MIN_DIAMETER_FOR_FINE_SCALE_PX = 18


class NetworkSegmenter:
    """A `Segmenter` that uses the size network and an outline network.

    Parameters
    ----------
    model_path
        An outline network from `nuclens train`. The default is the built-in model of `method`.
    worker_count
        The maximum number of CPU cores to use.
    method
        A key of `NETWORK_PRESETS`.

    Raises
    ------
    UsageError
        If `model_path` is not a valid outline network, or was trained for another method.
    """

    def __init__(
        self, model_path: Path | None = None, worker_count: int = 1, method: str = DEFAULT_METHOD
    ) -> None:
        self._method = method
        self._worker_count = worker_count
        self.preset = NETWORK_PRESETS[method]
        self.outline_network = load_network(
            "outlines", model_path or WEIGHTS_DIRECTORY / f"{self.preset.weights_name}.onnx"
        )
        trained_method = self.outline_network.metadata.get(METHOD_KEY, method)
        if trained_method != method:
            raise UsageError(f"{model_path} was trained for another method. Pass --method {trained_method}.")
        self._size_network = load_network("sizes")
        self._networks_by_thread_count = {1: self.outline_network}

    @property
    def identity(self) -> dict[str, str]:
        """The method's name and the digests of both models."""
        return {
            "method": self._method,
            "outlines": self.outline_network.digest,
            "sizes": self._size_network.digest,
        }

    def create_plan(
        self, plane: Plane, *, diameter_px: float | None = None, pixel_size_um: float | None = None
    ) -> SegmentationPlan:
        """Estimate the nuclear contrast and diameter of `plane`, and choose the scale and the tile size."""
        estimate = estimate_diameter(self._size_network, plane, pixel_size_um, self._worker_count)
        diameter = resolve_diameter(diameter_px, estimate)
        if diameter.value is None:  # The size network has examined the whole image, and found no nucleus.
            return SegmentationPlan(
                lambda window: create_empty_result(get_window_shape(window)),
                diameter,
                MAX_TILE_PX,
                0,
                BLOCK_PX,
            )
        grid_px = choose_grid_size(diameter.value, self.preset)
        tile_px = min(_TILE_BLOCKS * grid_px, MAX_TILE_PX)
        if len(split_into_windows(plane.shape, tile_px, grid_px)) > _MAX_LARGE_TILE_COUNT:
            tile_px = min(_SLIDE_TILE_BLOCKS * grid_px, tile_px)
        # Concurrent tiles save 22% of the time on two cores, so only surplus cores become inference threads.
        tile_count = len(split_into_windows(plane.shape, tile_px, grid_px))
        thread_count = math.ceil(self._worker_count / count_concurrent_tiles(tile_count, self._worker_count))
        # `setdefault` is atomic, so concurrent plans get the same instance, which `close` releases.
        network = self._networks_by_thread_count.setdefault(
            thread_count, Network(self.outline_network.weights, thread_count)
        )
        dark_level = None
        if estimate.windows_with_nuclei:
            dark_level = float(fill_no_data(plane[estimate.windows_with_nuclei[0]]).min())
        window_segmenter = WindowSegmenter(network, self.preset, plane, estimate.photometry, dark_level)
        typical_px = diameter.value
        small_px, large_px = estimate.find_outlying_diameters(typical_px)
        fine_grid_px = choose_grid_size(max(small_px, _MIN_SMALL_DIAMETER_PX), self.preset)
        multipass_segmenter = MultipassSegmenter(
            window_segmenter,
            self._size_network,
            grid_px,
            coarse_grid_px=choose_grid_size(large_px, self.preset),
            fine_grid_px=fine_grid_px if typical_px >= _MIN_DIAMETER_FOR_FINE_SCALE_PX else None,
        )
        return SegmentationPlan(
            multipass_segmenter.segment_window,
            diameter,
            tile_px,
            HALO_BLOCKS * grid_px,
            grid_px,
            self._release_memory,
        )

    def close(self) -> None:
        """Free the inference buffers of all networks."""
        self._release_memory()

    def _release_memory(self) -> None:
        for network in [self._size_network, *self._networks_by_thread_count.values()]:
            network.release_memory()
