"""The interface between a segmentation method and the pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from nuclens.core.array_types import Array, LabelArray, Plane, ResolvedValue, Window


@dataclass(frozen=True)
class TileResult:
    """The objects that a segmenter detected in one window.

    Attributes
    ----------
    labels
        A label image of the window's shape, with 0 for the background.
    uncertainty
        An array of shape (max label + 1, len(UNCERTAINTY_COLUMNS)), indexed by label. It is None for
        methods other than the built-in networks.
    """

    labels: LabelArray
    uncertainty: Array | None = None


@dataclass(frozen=True)
class SegmentationPlan:
    """A segmenter's parameters for one image. They are computed once, and are the same for all tiles.

    Attributes
    ----------
    segment_window
        Returns the objects in a window of the image. It must be thread-safe.
    diameter_px
        The typical nuclear diameter in pixels, and the source of that value.
    tile_px
        The maximum side length of a tile in pixels, without its halo.
    halo_px
        The margin in pixels around a tile that `segment_window` needs as context.
    grid_px
        The alignment of windows: each window starts at a multiple of `grid_px`.
    release_memory
        Frees the buffers that `segment_window` retains between tiles. The plan remains usable.
    """

    segment_window: Callable[[Window], TileResult]
    diameter_px: ResolvedValue[float | None]
    tile_px: int
    halo_px: int
    grid_px: int
    release_memory: Callable[[], None] = lambda: None


class Segmenter(Protocol):
    """A segmentation method with its settings and models. The caller must call `close` after use."""

    @property
    def identity(self) -> dict[str, str]:
        """The method, its settings and its model digests. Cached results are valid while it is unchanged."""

    def create_plan(
        self, plane: Plane, *, diameter_px: float | None, pixel_size_um: float | None
    ) -> SegmentationPlan:
        """Determine the image-wide parameters for `plane`, a nuclear channel of shape (rows, columns).

        `diameter_px` is the user-specified nuclear diameter, or None to let the method estimate it.
        `pixel_size_um` is None if the image is not calibrated.
        """

    def close(self) -> None:
        """Free the inference buffers and terminate any worker process. Repeated calls have no effect."""
