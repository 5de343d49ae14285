"""Validate threshold names against the channels, and sample sheet columns against reserved names."""

from collections.abc import Sequence

from nuclens.core.errors import UsageError
from nuclens.measurement.schema import list_reserved_columns
from nuclens.phenotyping.thresholds import resolve_thresholds
from nuclens.runs.settings import Settings


def check_column_names(
    sheet_columns: Sequence[str],
    channel_names: Sequence[str],
    settings: Settings,
    probe_names: Sequence[str] = (),
) -> None:
    """Raise `UsageError` if a threshold matches none of `channel_names`, or a sheet column is reserved."""
    resolve_thresholds(settings.positive, channel_names, has_cells=bool(settings.expand_um))
    reserved_names = list_reserved_columns(channel_names, settings.positive, probe_names)
    for name in sheet_columns:
        if name in reserved_names:
            raise UsageError(
                f"The sample sheet's heading '{name}' is taken by a measurement. Rename that column."
            )
