"""Compare the options of two manifests, to warn when a command resets one to its default."""

from dataclasses import fields

from nuclens.core.option_names import format_flag
from nuclens.gene_position.settings import ComparisonSettings, Probe, SpotDetectionSettings
from nuclens.quality.selection import Selection
from nuclens.runs.manifest import RunManifest
from nuclens.runs.settings import Settings

_SCALAR_SETTINGS = [
    field.name for field in fields(Settings) if field.default is None or isinstance(field.default, str)
]

type _Options = dict[str, str]
"""The command-line text of each non-default option, by a key that is independent of its value."""


def list_dropped_options(previous: RunManifest, current: RunManifest) -> list[str]:
    """Return the options, as typed on the command line, that `previous` sets and `current` does not."""
    current_options = _list_options(current)
    return [option_text for key, option_text in _list_options(previous).items() if key not in current_options]


def _list_options(manifest: RunManifest) -> _Options:
    options = _list_setting_options(manifest.settings) | _list_selection_options(manifest.selection)
    for probe in manifest.probes:
        options |= _list_probe_options(probe)
    options |= {text: text for text in (f"--ratio {'/'.join(names)}" for names in manifest.ratios)}
    if comparison := manifest.comparison:
        options["--reference"] = f"the comparisons (compare --reference {comparison.reference})"
        options |= _list_changed_fields(
            comparison, ComparisonSettings, measure="--measure", min_nuclei="--min-nuclei"
        )
    return options


def _list_setting_options(settings: Settings) -> _Options:
    options = _list_changed_fields(
        settings, Settings, **{name: format_flag(name) for name in _SCALAR_SETTINGS}
    )
    option_texts = [f"--include {name}" for name in settings.include]
    option_texts += [f"--exclude {name}" for name in settings.exclude]
    if settings.channel_names:
        option_texts.append("--marker-sheet")
    if settings.manual:
        option_texts.append("--manual")
    if not settings.markers:
        option_texts.append("--no-markers")
    if not settings.check_content:
        option_texts.append("--no-check-content")
    options |= {text: text for text in option_texts}
    for name, level in settings.positive.items():
        options[f"--positive {name}"] = f"--positive {name}={level:g}"
    return options


def _list_selection_options(selection: Selection) -> _Options:
    selection_rules = list(
        _list_changed_fields(selection, Selection, top="--top", min_quality="--min-quality").values()
    )
    if selection.weighted:
        selection_rules.append("--weighted")
    options = {"selection rule": selection_rules[0]} if selection_rules else {}  # The rules share one key.
    if selection.where:
        options["--where"] = f"--where {selection.where!r}"
    return options


def _list_probe_options(probe: Probe) -> _Options:
    options = {f"--probe {probe.name}": f"--probe {probe.name}={probe.channel}"}
    if probe.spots_path:
        options[f"--spots {probe.name}"] = f"--spots {probe.name}={probe.spots_path}"
    if any(offset_px := probe.detection.offset_px):
        options[f"--offset {probe.name}"] = f"--offset {probe.name}={','.join(map(str, offset_px))}"
    return options | _list_changed_fields(
        probe.detection,
        SpotDetectionSettings,
        threshold="--threshold",
        min_relative_intensity="--faintest",
        sigma_px="--spot-sigma",
    )


def _list_changed_fields(settings: object, settings_type: type, **options_by_field: str) -> _Options:
    return {
        option: f"{option} {getattr(settings, name)}"
        for name, option in options_by_field.items()
        if getattr(settings, name) != getattr(settings_type, name)
    }
