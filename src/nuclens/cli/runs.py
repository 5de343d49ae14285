"""The commands that inspect images, and create and export runs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nuclens
from nuclens.api.options import InputOptions, MeasuringOptions, MethodOptions
from nuclens.cli.app import OutputPath, parse_pairs, register_command
from nuclens.cli.terminal import print_error, print_line, show_progress
from nuclens.core.errors import UsageError
from nuclens.core.messages import format_examples, summarize_failures

if TYPE_CHECKING:
    from nuclens.images.image import ImageInfo

_MAX_LISTED_CHANNELS = 5


@register_command(InputOptions, MethodOptions, MeasuringOptions, "workers")
def segment(inputs: list[Path], /, *, output: OutputPath, **options: Any) -> int:
    """Segment the nuclei, and write labels, tables and a report.

    Parameters
    ----------
    inputs
        Image files, or directories of them.
    output
        The run directory. Cached results in it are reused.
    """
    with show_progress() as on_progress:
        run = nuclens.segment(inputs, output, on_progress=on_progress, **_parse_thresholds(options))
    return _print_run(run)


@register_command(InputOptions, MeasuringOptions, "workers")
def measure(
    inputs: list[Path], /, *, masks: Path, output: OutputPath, manual: bool = False, **options: Any
) -> int:
    """Create a run from another tool's masks, with the same outputs as segment.

    Parameters
    ----------
    inputs
        Image files, or directories of them.
    masks
        A directory with a mask named after each image: labels, binary, colour-coded, ImageJ ROIs or GeoJSON.
    output
        The run directory.
    manual
        A person drew every outline. Each then has a quality of 1, so no ranker filters it.
    """
    with show_progress() as on_progress:
        run = nuclens.measure(
            inputs, masks, output, manual=manual, on_progress=on_progress, **_parse_thresholds(options)
        )
    return _print_run(run)


@register_command("images", "workers")
def export(run: Path, /, *, to: str, output: OutputPath, **options: Any) -> int:
    """Write a run's nuclei for QuPath, ImageJ, AnnData or OME-Zarr viewers.

    Parameters
    ----------
    run
        The run directory.
    to
        The format: geojson (QuPath), rois (ImageJ), h5ad (AnnData) or ome-zarr.
    output
        The directory for the exported files.
    """
    with show_progress() as on_progress:
        paths = nuclens.export(run, to, output, on_progress=on_progress, **options)
    print_line(f"Wrote {paths[0]}" if len(paths) == 1 else f"Wrote {len(paths):,} files to {output}")
    return 0


@register_command(InputOptions)
def inspect(inputs: list[Path], /, **options: Any) -> int:
    """Show how each file would be read: grouping, axes, channels, nuclear channel and pixel size.

    Parameters
    ----------
    inputs
        Image files, or directories of them.
    """
    inspection = nuclens.inspect(inputs, **options)
    for image in inspection.images:
        _print_image_info(image, inspection.files[image.id])
    _print_skipped_files(inspection.skipped.items())
    for message in [*inspection.warnings, *summarize_failures(inspection.failures.items())]:
        print_error(message)
    return 1 if inspection.failures else 0


def _parse_thresholds(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with the NAME=VALUE strings of `positive` parsed into a dict."""
    level_texts = parse_pairs("--positive", options.get("positive", ()))
    try:
        return options | {
            "positive": {name: float(level_text) for name, level_text in level_texts.items()} or None
        }
    except ValueError as error:
        raise UsageError("Write --positive as NAME=VALUE, such as Ki67=500.") from error


def _print_run(run: nuclens.Run) -> int:
    """Print a summary of `run`, and return the exit status."""
    nucleus_count = sum(image.nucleus_count for image in run.images)
    print_line(f"{nucleus_count:,} nuclei in {len(run.images)} of {len(run.manifest.inputs)} images.")
    if run.samples.included_areas:
        print_line("Only those in the included regions are in the tables: see counts.csv.")
    channel_counts = Counter(
        (image.nuclear_channel_name, image.nuclear_channel.source) for image in run.images
    )
    for (name, reason), image_count in channel_counts.most_common(_MAX_LISTED_CHANNELS):
        heading = f"Nuclear channel of {image_count}" if len(channel_counts) > 1 else "Nuclear channel"
        print_line(f"{heading}: {name} ({reason})")
    _print_skipped_files((entry.reason, entry.files) for entry in run.manifest.skipped)
    print_line(f"Check the outlines in {run.folder.report}")
    return 1 if run.failures else 0


def _print_skipped_files(paths_by_reason: Iterable[tuple[str, Sequence[Path]]]) -> None:
    for reason, paths in paths_by_reason:
        print_line(f"Skipped {len(paths):,} ({reason}): {format_examples([path.name for path in paths])}")


def _print_image_info(image: ImageInfo, roles: Mapping[Path, str]) -> None:
    names_by_role: dict[str, list[str]] = {}
    for path, role in roles.items():
        names_by_role.setdefault(role, []).append(path.name)
    scene_suffix = f", scene {image.scene}" if image.scene else ""
    projection_suffix = f", maximum of {image.plane_count} planes" if image.plane_count > 1 else ""
    channel_list = ", ".join(f"{index} {name}" for index, name in enumerate(image.channel_names))
    nuclear_index = image.nuclear_channel.value
    pixel_size = f"{image.pixel_size_um.value:.4g} µm" if image.pixel_size_um.value else "unknown"
    descriptions = {
        "files": f"{image.file_grouping}{scene_suffix}",
        "axes": f"{image.axes.value} ({image.axes.source})",
        "size": f"{image.shape[1]} x {image.shape[0]} px{projection_suffix}",
        "channels": f"{channel_list} ({image.channel_names_source})",
        "nuclear": f"{nuclear_index} {image.channel_names[nuclear_index]} ({image.nuclear_channel.source})",
        "pixel size": f"{pixel_size} ({image.pixel_size_um.source})",
    }
    if location := ", ".join(f"{name} {value}" for name, value in vars(image.location).items() if value):
        descriptions["location"] = location.replace("time_point", "time point", 1)
    print_line(image.id)
    for heading, description in descriptions.items():
        print_line(f"  {heading:<12}{description}")
        for role, names in names_by_role.items() if heading == "files" else ():
            print_line(f"{'':16}{role}: {format_examples(names)}")
