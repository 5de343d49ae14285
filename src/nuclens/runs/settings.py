"""The settings of `segment` and `measure`, as a run stores them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, with_config

from nuclens.core.arguments import to_boolean, to_integer
from nuclens.core.errors import UsageError
from nuclens.core.serialization import declare_json_key
from nuclens.images.image import ReadOptions
from nuclens.measurement.schema import Origin
from nuclens.segmentation.network.presets import DEFAULT_METHOD

_PATH_FIELDS = ("masks", "model", "ranker", "samples", "regions")


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Settings(ReadOptions):
    """Every option that determines the results of a run.

    The field names are the public keywords of `nuclens.segment`, which documents them, and also the keys
    under `settings` in run.json.
    """

    channel_names: tuple[str, ...] = ()
    channel_notes: Annotated[tuple[tuple[str, ...], ...], declare_json_key("channel_notes")] = ()
    method: str = DEFAULT_METHOD
    masks: Path | None = None
    manual: bool = False
    # An int is not converted to float, because its JSON text is part of the cache key of the labels.
    diameter_px: int | float | None = None
    tile_px: int | None = None
    markers: bool = True
    model: Path | None = None
    ranker: Path | None = None
    samples: Path | None = None
    regions: Path | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    expand_um: float | None = None
    positive: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, value, minimum, maximum, unit in [
            ("--diameter", self.diameter_px, 4, 400, "px"),
            ("--tile", self.tile_px, 32, 8192, "px"),
            ("--expand", self.expand_um, 0, 100, "µm"),
        ]:
            if value is not None and not minimum <= value <= maximum:
                raise UsageError(f"{option} must be between {minimum} and {maximum} {unit}; got {value}.")
        if (self.include or self.exclude) and not self.regions:
            raise UsageError("--include and --exclude name regions. Pass their outlines with --regions.")

    @property
    def origin(self) -> Origin:
        """The origin of the outlines that were not corrected."""
        if self.manual:
            return Origin.MANUAL
        return Origin.IMPORTED if self.masks else Origin.AUTOMATIC

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build the settings from keyword arguments as users pass them.

        A value of None selects the default. Paths may be strings, and numbers may be NumPy scalars.
        `include` and `exclude` accept a single string. An invalid value raises `UsageError`.
        """
        field_values = {
            name: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            for name, value in options.items()
            if value is not None
        }
        for name in field_values.keys() & _PATH_FIELDS:
            field_values[name] = Path(field_values[name]).expanduser().resolve()
        for name in field_values.keys() & {"include", "exclude"}:
            field_values[name] = (
                (field_values[name],) if isinstance(field_values[name], str) else tuple(field_values[name])
            )
        if "tile_px" in field_values:
            field_values["tile_px"] = to_integer("--tile", field_values["tile_px"])
        field_values["markers"] = to_boolean("--markers", field_values.get("markers", True))
        field_values["manual"] = to_boolean("--manual", field_values.get("manual", False))
        field_values["positive"] = {
            name: float(level) for name, level in field_values.get("positive", {}).items()
        }
        return cls(**field_values)
