"""The segmenter that wraps a third-party function that maps an image to a label image."""

import threading
from collections.abc import Callable

import numpy as np

from nuclens.core.array_types import Array, LabelArray, Plane, ResolvedValue, Window
from nuclens.core.errors import NuclensError, ProcessingError, format_error
from nuclens.core.filters import fill_no_data
from nuclens.core.windows import get_full_window
from nuclens.segmentation.base import SegmentationPlan, TileResult
from nuclens.segmentation.external.worker_client import ExternalProcess
from nuclens.segmentation.network.diameter_estimation import estimate_diameter
from nuclens.segmentation.network.runtime import load_network

type SegmentationFunction = Callable[[Array, float | None, float | None], LabelArray]
"""Maps a 2D image, the pixel size in µm and the user-specified diameter in pixels to a label image."""

_TILE_PX = 2560
_MIN_HALO_PX = 192
_HALO_DIAMETERS = 3


class ExternalSegmenter:
    """A `Segmenter` that calls a plug-in or an `ExternalProcess` on each tile.

    Parameters
    ----------
    function
        The function that segments a tile. It is called from one thread at a time.
    function_identity
        The name of the method under the key "method", and all other values that its labels depend on.
    """

    def __init__(self, function: SegmentationFunction, function_identity: dict[str, str]) -> None:
        self.function = function
        self.function_identity = function_identity
        self._name = function_identity["method"]
        self._lock = threading.Lock()
        self._size_network = load_network("sizes")

    @property
    def identity(self) -> dict[str, str]:
        """The function's identity, and the digest of the size network, which selects the tiles to skip."""
        return self.function_identity | {"sizes": self._size_network.digest}

    def create_plan(
        self, plane: Plane, *, diameter_px: float | None = None, pixel_size_um: float | None = None
    ) -> SegmentationPlan:
        """Return a plan that passes `diameter_px` and `pixel_size_um` to the function unchanged.

        The plan's `segment_window` raises `ProcessingError` if the function fails or returns invalid labels.
        """

        def segment_window(window: Window) -> TileResult:
            pixels = fill_no_data(plane[window])
            # Skip tiles without nuclei: external methods normalize each tile's contrast, so they would detect
            # nuclei in background noise.
            is_tile = window != get_full_window(plane.shape)
            if is_tile and not estimate_diameter(self._size_network, pixels, None, 1).windows_with_nuclei:
                return TileResult(np.zeros(pixels.shape, np.int32))
            return TileResult(self._call_function(pixels, pixel_size_um, diameter_px))

        diameter = ResolvedValue(diameter_px, "given" if diameter_px else f"left to {self._name}")
        halo_px = max(_MIN_HALO_PX, round(_HALO_DIAMETERS * (diameter_px or 0)))
        return SegmentationPlan(
            segment_window,
            diameter,
            _TILE_PX,
            halo_px,
            grid_px=1,
            release_memory=self._size_network.release_memory,
        )

    def close(self) -> None:
        """Terminate the worker process, if any, and free the buffers of the size network."""
        if isinstance(self.function, ExternalProcess):
            self.function.close()
        self._size_network.release_memory()

    def _call_function(
        self, pixels: Array, pixel_size_um: float | None, diameter_px: float | None
    ) -> LabelArray:
        try:
            with self._lock:
                labels = np.asarray(self.function(pixels, pixel_size_um, diameter_px))
        except NuclensError:
            raise
        except Exception as error:
            raise ProcessingError(
                f"{self._name} failed ({format_error(error)}). Report this to its authors."
            ) from error
        if labels.shape != pixels.shape or labels.dtype.kind not in "iu" or labels.min() < 0:
            raise ProcessingError(
                f"{self._name} must return non-negative integer labels of shape {pixels.shape}; "
                f"got {labels.dtype} of shape {labels.shape}. Report this to its authors."
            )
        if labels.max() > labels.size:  # Sparse labels could overflow int32 and tables indexed by label.
            labels = np.searchsorted(np.union1d(labels, 0), labels)
        return labels.astype(np.int32)
