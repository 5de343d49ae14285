"""Tiling of images into rectangular windows, and conversion of window coordinates."""

from itertools import pairwise, product

from nuclens.core.array_types import Window

INVERSE_GOLDEN_RATIO = 0.6180339887498949


def get_full_window(shape: tuple[int, ...]) -> Window:
    """Return the window that spans an entire image of this `shape`."""
    return slice(0, shape[0]), slice(0, shape[1])


def get_central_window(shape: tuple[int, ...], side_px: int) -> Window:
    """Return the square of `side_px` at the center of an image of this `shape`, clipped to the image."""
    rows, columns = (
        slice(max(length - side_px, 0) // 2, min((length + side_px) // 2, length)) for length in shape
    )
    return rows, columns


def split_into_windows(shape: tuple[int, ...], side_px: int, grid_px: int = 1) -> list[Window]:
    """Partition an image into windows of nearly equal size, in row-major order.

    Windows start at multiples of `grid_px`, and no side exceeds the larger of `side_px` and `grid_px`.
    """

    def split_axis(length: int) -> list[slice]:
        cell_count = -(-length // grid_px)
        window_count = -(-cell_count // max(side_px // grid_px, 1))
        edges = [
            min(cell_count * index // window_count * grid_px, length) for index in range(window_count + 1)
        ]
        return [slice(start, stop) for start, stop in pairwise(edges)]

    return list(product(split_axis(shape[0]), split_axis(shape[1])))


def make_tile_grid(shape: tuple[int, ...], side_px: int) -> list[Window]:
    """Partition an image into square tiles in row-major order. Tiles are clipped to the image bounds."""

    def split_axis(length: int) -> list[slice]:
        return [slice(start, min(start + side_px, length)) for start in range(0, length, side_px)]

    return list(product(split_axis(shape[0]), split_axis(shape[1])))


def list_tiles(window: Window, side_px: int, shape: tuple[int, ...]) -> list[Window]:
    """Return the tiles of `make_tile_grid(shape, side_px)` that intersect `window`."""
    aligned_window = align_window(window, side_px, shape)
    return [
        to_global_window(tile, aligned_window)
        for tile in make_tile_grid(get_window_shape(aligned_window), side_px)
    ]


def expand_window(window: Window, margin_px: int, shape: tuple[int, ...]) -> Window:
    """Add `margin_px` on every side of `window`, and clip the result to an image of this `shape`."""
    rows, columns = (
        slice(max(axis_slice.start - margin_px, 0), min(axis_slice.stop + margin_px, length))
        for axis_slice, length in zip(window, shape, strict=True)
    )
    return rows, columns


def align_window(window: Window, grid_px: int, shape: tuple[int, ...]) -> Window:
    """Extend `window` to multiples of `grid_px`, and clip the result to an image of this `shape`."""
    rows, columns = (
        slice(axis_slice.start // grid_px * grid_px, min(-(-axis_slice.stop // grid_px) * grid_px, length))
        for axis_slice, length in zip(window, shape, strict=True)
    )
    return rows, columns


def intersect_windows(first: Window, second: Window) -> Window:
    """Return the intersection of two overlapping windows."""
    rows, columns = (
        slice(max(first_slice.start, second_slice.start), min(first_slice.stop, second_slice.stop))
        for first_slice, second_slice in zip(first, second, strict=True)
    )
    return rows, columns


def to_local_window(window: Window, outer_window: Window) -> Window:
    """Convert `window` from image coordinates to coordinates relative to `outer_window`."""
    return _translate_window(window, -outer_window[0].start, -outer_window[1].start)


def to_global_window(window: Window, outer_window: Window) -> Window:
    """Convert `window` from coordinates relative to `outer_window` to image coordinates."""
    return _translate_window(window, outer_window[0].start, outer_window[1].start)


def _translate_window(window: Window, row_offset: int, column_offset: int) -> Window:
    rows, columns = window
    return (
        slice(rows.start + row_offset, rows.stop + row_offset),
        slice(columns.start + column_offset, columns.stop + column_offset),
    )


def get_window_shape(window: Window) -> tuple[int, int]:
    """Return the height and width of `window` in pixels."""
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def sort_quasirandomly(windows: list[Window]) -> list[Window]:
    """Return `windows` in a deterministic, low-discrepancy order, so that any prefix is an even sample."""
    order = sorted(range(len(windows)), key=lambda index: index * INVERSE_GOLDEN_RATIO % 1)
    return [windows[index] for index in order]
