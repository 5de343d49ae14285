"""Resolution of the pixel size from image metadata."""

import math
from collections.abc import Sequence

from nuclens.core.array_types import ResolvedValue
from nuclens.io.readers.raster import PixelSpacing

# A value outside this range is a print resolution or a writer's default, not a microscope calibration.
_MIN_PIXEL_SIZE_UM = 0.005
_MAX_PIXEL_SIZE_UM = 10.0

# A plural "s" is removed before the lookup, which turns "inches" into "inche".
_UM_PER_UNIT = {
    **dict.fromkeys(["µm", "μm", "um", r"\u00b5m", r"\u03bcm", "micron", "micrometer", "micrometre"], 1.0),
    **dict.fromkeys(["pm", "picometer"], 1e-6),
    **dict.fromkeys(["å", "angstrom"], 1e-4),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-3),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1e3),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 1e4),
    **dict.fromkeys(["m", "meter", "metre"], 1e6),
    **dict.fromkeys(["in", "inch", "inche"], 25400.0),
}


def resolve_pixel_size(
    spacings: Sequence[PixelSpacing | None], override_um: float | None
) -> ResolvedValue[float | None]:
    """Return the pixel size in µm from `override_um`, or else from the `spacings` of an image's files.

    The value is None if no spacing is plausible and isotropic, or if the files differ by more than 1%.
    """
    if override_um is not None:
        return ResolvedValue(override_um, "given")
    candidates = [_convert_spacing(spacing) for spacing in spacings]
    sizes_um = [candidate.value for candidate in candidates if candidate.value]
    if sizes_um and max(sizes_um) > 1.01 * min(sizes_um):
        return ResolvedValue(None, f"its files say both {min(sizes_um):.4g} and {max(sizes_um):.4g} µm")
    return max(candidates, key=lambda candidate: candidate.value or 0)


def _convert_spacing(spacing: PixelSpacing | None) -> ResolvedValue[float | None]:
    if spacing is None:
        return ResolvedValue(None, "the image states none")
    sizes_um = []
    for size, unit in [(spacing.x, spacing.unit), (spacing.y, spacing.y_unit or spacing.unit)]:
        um_per_unit = _UM_PER_UNIT.get(unit.strip().lower().removesuffix("s"))
        if um_per_unit is None:
            return ResolvedValue(None, f"{spacing.source} is in '{unit}', which is no length")
        sizes_um.append(size * um_per_unit)
    x_um, y_um = sizes_um
    if not _MIN_PIXEL_SIZE_UM <= x_um <= _MAX_PIXEL_SIZE_UM:
        return ResolvedValue(None, f"{spacing.source} says {x_um:.6g} µm, which is not plausible")
    if not math.isclose(x_um, y_um, rel_tol=0.01):
        return ResolvedValue(None, f"{spacing.source} says {x_um:.4g} by {y_um:.4g} µm, which is not square")
    return ResolvedValue(float(f"{math.sqrt(x_um * y_um):.7g}"), spacing.source)
