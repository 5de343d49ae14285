"""The settings of spot detection and of group comparisons, as a run stores them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Annotated

from nuclens.core.errors import UsageError
from nuclens.core.serialization import declare_json_key
from nuclens.gene_position.radial_position import RADIAL_MEASURES

DEFAULT_MIN_NUCLEI = 50
COPY_MEASURE = "copies"
"""The measure that stands for the copy number of every probe."""
_LOWEST_MIN_NUCLEI = 5
_MAX_OFFSET_PX = 100
_MAX_PROBE_NAME_LENGTH = 40


@dataclass(frozen=True, kw_only=True)
class SpotDetectionSettings:
    """The parameters of spot detection in one channel.

    Attributes
    ----------
    threshold
        The minimum height of a spot, in standard deviations of the filtered noise. The effective threshold is
        slightly higher for a Z-stack, because more voxels produce more false positives.
    min_relative_intensity
        The minimum intensity relative to the brightest spots. Dimmer spots are discarded as non-specific.
    sigma_px
        The Gaussian sigma of a single spot. If None, it is estimated for each image.
    single_intensity
        The integrated intensity of a single spot. If None, it is estimated for each image.
    offset_px
        The (x, y, z) offset of this channel relative to the nuclear channel, in pixels and planes.
    """

    threshold: Annotated[float, declare_json_key("threshold")] = 5.0
    min_relative_intensity: Annotated[float, declare_json_key("faintest")] = 0.25
    sigma_px: Annotated[float | None, declare_json_key("sigma_px")] = None
    single_intensity: Annotated[float | None, declare_json_key("spot_intensity")] = None
    offset_px: Annotated[tuple[float, float, float], declare_json_key("offset_px")] = (0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        for option, value, min_value, max_value in [
            ("--threshold", self.threshold, 2, 1000),
            ("--faintest", self.min_relative_intensity, 0, 1),
            ("--spot-sigma", self.sigma_px, 0.7, 12),
            *(
                ("--offset", offset_component, -_MAX_OFFSET_PX, _MAX_OFFSET_PX)
                for offset_component in self.offset_px
            ),
        ]:
            if value is not None and not min_value <= value <= max_value:
                raise UsageError(f"{option} must be between {min_value} and {max_value}; got {value:g}.")
        if self.single_intensity is None:
            return
        if not 0 < self.single_intensity < math.inf:
            raise UsageError(f"--spot-intensity must be a positive number; got {self.single_intensity:g}.")
        if self.sigma_px is None:
            raise UsageError(
                "--spot-intensity needs --spot-sigma for the same probe. Take both from calibration.csv."
            )


def to_3d_offset(offset_px: Sequence[float]) -> tuple[float, float, float]:
    """Return an offset of (x, y) or (x, y, planes) as three floats, or raise `UsageError`."""
    if isinstance(offset_px, str) or len(offset_px) not in (2, 3):
        raise UsageError(f"--offset must be X,Y in pixels, or X,Y,PLANES; got {offset_px!r}.")
    x, y, planes, *_ = *map(float, offset_px), 0.0
    return x, y, planes


@dataclass(frozen=True)
class Probe:
    """A FISH probe: its name, its unparsed channel name or index, and its spot detection settings.

    If `spots_path` is set, the spots come from that table, or directory of tables, instead of detection.
    """

    name: Annotated[str, declare_json_key("name")]
    channel: Annotated[str, declare_json_key("channel")]
    detection: Annotated[SpotDetectionSettings, declare_json_key("search")]
    spots_path: Annotated[Path | None, declare_json_key("spots")] = None

    def __post_init__(self) -> None:
        if not (0 < len(self.name) <= _MAX_PROBE_NAME_LENGTH and self.name.isprintable()):
            raise UsageError(
                f"--probe {self.name}={self.channel}: the name must have "
                f"1 to {_MAX_PROBE_NAME_LENGTH} printable characters."
            )


def parse_ratio(text: str, probe_names: Sequence[str]) -> tuple[str, str]:
    """Return the two of `probe_names` that `text` gives as NUMERATOR/DENOMINATOR, or raise `UsageError`."""
    for names in permutations(probe_names, 2):
        if "".join(str(text).split()) == "".join("/".join(names).split()):
            return names
    raise UsageError(
        f"--ratio {text} must be two different probes as A/B. Choose from {', '.join(probe_names)}."
    )


@dataclass(frozen=True, kw_only=True)
class ComparisonSettings:
    """The parameters of a comparison between groups.

    Attributes
    ----------
    reference
        The name of the reference group, against which all other groups are tested.
    measure
        One of `RADIAL_MEASURES`, `COPY_MEASURE`, or a numeric column of nuclei.csv.
    min_nuclei
        The minimum number of selected nuclei with a spot. A sample with fewer has the verdict "undecided".
    """

    reference: Annotated[str, declare_json_key("reference")]
    measure: Annotated[str, declare_json_key("measure")] = "cedt"
    min_nuclei: Annotated[int, declare_json_key("fewest_nuclei")] = DEFAULT_MIN_NUCLEI

    def __post_init__(self) -> None:
        if self.min_nuclei < _LOWEST_MIN_NUCLEI:
            raise UsageError(f"--min-nuclei must be at least {_LOWEST_MIN_NUCLEI}; got {self.min_nuclei}.")

    @property
    def is_radial(self) -> bool:
        """Whether the measure is a position of spots, as opposed to a property of nuclei."""
        return self.measure in RADIAL_MEASURES
