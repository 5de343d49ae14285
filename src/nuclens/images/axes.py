"""Resolution of the axis order of an image array."""

import math

from nuclens.core.array_types import ResolvedValue
from nuclens.core.errors import InputError
from nuclens.io.readers.raster import MAX_PIXELS, Raster

MAX_CHANNELS = 400
MAX_PLANES = 100_000


def resolve_axes(raster: Raster, axes_option: str | None, *, expects_channels: bool) -> ResolvedValue[str]:
    """Assign an axis letter to every dimension of `raster`.

    Parameters
    ----------
    raster
        The array and the axes that its metadata declares.
    axes_option
        The value of `--axes`, which overrides the metadata. It may omit singleton dimensions.
    expects_channels
        Whether a single unlabeled dimension is interpreted as the channel axis.

    Returns
    -------
    ResolvedValue
        One letter per dimension. A singleton dimension may remain `?`.

    Raises
    ------
    InputError
        If the axes are ambiguous, or the image is empty, is not numeric or exceeds a size limit.
    """
    dimensions = [index for index, size in enumerate(raster.shape) if size > 1 or raster.axes[index] in "YX"]
    if axes_option:
        axes = ResolvedValue(_expand_axes_option(raster, dimensions, axes_option), "given")
    else:
        axes = _infer_axes(raster, dimensions, expects_channels)
    _check_limits(raster, dict(zip(axes.value, raster.shape, strict=True)))
    return axes


def convert_time_to_cycles(raster: Raster, axes: ResolvedValue[str], marker_count: int) -> ResolvedValue[str]:
    """Return `axes` with R, the cycle axis, instead of T if `marker_count` equals cycles times channels.

    CODEX stores its cycles on the time axis of a hyperstack.
    """
    axis_sizes = dict(zip(axes.value, raster.shape, strict=True))
    cycle_count = axis_sizes.get("T", 1)
    if cycle_count == 1 or "R" in axis_sizes or marker_count != cycle_count * axis_sizes.get("C", 1):
        return axes
    return ResolvedValue(axes.value.replace("T", "R"), "the marker sheet lists the channels of every cycle")


def _expand_axes_option(raster: Raster, dimensions: list[int], axes_option: str) -> str:
    """Insert `?` for the singleton dimensions that `axes_option` omits."""
    if len(axes_option) == len(raster.shape):
        return axes_option
    if len(axes_option) != len(dimensions):
        raise InputError(
            f"{raster.name}: --axes {axes_option} does not match the shape {_format_shape(raster)}. "
            "Pass one letter per axis."
        )
    letters_by_dimension = dict(zip(dimensions, axes_option, strict=True))
    return "".join(letters_by_dimension.get(index, "?") for index in range(len(raster.shape)))


def _infer_axes(raster: Raster, dimensions: list[int], expects_channels: bool) -> ResolvedValue[str]:
    z_stack_axes = "".join(raster.axes[index] for index in dimensions).replace("?", "Z")
    if not {"Y", "X"} <= set(raster.axes):
        raster_name = f"{raster.name} ({raster.scene})" if raster.scene else raster.name
        raise InputError(
            f"{raster_name}: the image is a side view or a line scan, not an XY plane. "
            f"Pass --axes {z_stack_axes[:-2]}YX to read it as one."
        )
    unlabeled_indices = [index for index in dimensions if raster.axes[index] == "?"]
    if not unlabeled_indices:
        return ResolvedValue(raster.axes, "the file" if raster.files else "the array's shape")

    axis_index = unlabeled_indices[0]
    axis_size = raster.shape[axis_index]
    axis_sizes = dict(zip(raster.axes, raster.shape, strict=True))
    # More samples per pixel than rows or columns indicate that the writer mislabeled the axes.
    is_mislabeled = axis_index == len(raster.shape) - 1 and axis_size > min(axis_sizes["Y"], axis_sizes["X"])
    if is_mislabeled or len(unlabeled_indices) > 1 or "C" in axis_sizes:
        hint = "Pass --axes, such as CYX or ZCYX."
    elif expects_channels or len(raster.channel_names) == axis_size:
        axes = f"{raster.axes[:axis_index]}C{raster.axes[axis_index + 1 :]}"
        return ResolvedValue(axes, "the unnamed axis holds the channels")
    else:
        hint = (
            f"Pass --channel (0 to {axis_size - 1}) for channels, --axes {z_stack_axes} for a Z-stack, "
            "or T instead of Z for separate fields."
        )
    raise InputError(f"{raster.name}: the axes of the shape {_format_shape(raster)} are not known. {hint}")


def _format_shape(raster: Raster) -> str:
    return " x ".join(map(str, raster.shape))


def _check_limits(raster: Raster, axis_sizes: dict[str, int]) -> None:
    if not math.prod(raster.shape):
        raise InputError(f"{raster.name}: the image has no pixels. Check how it was cropped or exported.")
    if raster.dtype.kind not in "buif":
        raise InputError(
            f"{raster.name}: {raster.dtype} is not a valid intensity type. "
            "Convert the pixels to integers or floats."
        )
    for quantity, count, limit in [
        ("pixels", axis_sizes["Y"] * axis_sizes["X"], MAX_PIXELS),
        ("channels", math.prod(axis_sizes.get(axis, 1) for axis in "RCS"), MAX_CHANNELS),
        ("planes and time points", axis_sizes.get("Z", 1) * axis_sizes.get("T", 1), MAX_PLANES),
    ]:
        if count > limit:
            raise InputError(
                f"{raster.name}: the number of {quantity}, {count:,}, exceeds the limit of {limit:,}. "
                "Split the image, or correct --axes."
            )
