"""The commands that measure and compare gene position."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import nuclens
from nuclens.api.options import SelectingOptions
from nuclens.cli.app import OutputPath, StringList, parse_pairs, register_command
from nuclens.cli.terminal import TEXT_FORMAT, print_line, print_table, show_progress
from nuclens.core.errors import UsageError


@register_command("images", "workers")
def fish(
    run: Path,
    /,
    *,
    probe: StringList,
    threshold: float | None = None,
    faintest: float | None = None,
    spot_sigma: StringList = (),
    spot_intensity: StringList = (),
    offset: StringList = (),
    ratio: StringList = (),
    spots: StringList = (),
    **options: Any,
) -> int:
    """Detect FISH spots or other foci in a run's nuclei, and measure their radial position.

    Parameters
    ----------
    run
        The run directory.
    probe
        A probe as NAME=CHANNEL, where CHANNEL is a name or a zero-based index, or as a channel name only.
    threshold
        The minimum height of a spot, in standard deviations of the noise. By default, 5.
    faintest
        The minimum spot intensity, relative to a typical single spot. Dimmer spots are rejected as
        non-specific. By default, 0.25.
    spot_sigma
        The Gaussian sigma of a single spot, as NAME=PX, or as PX for all probes. By default it is estimated.
    spot_intensity
        The integrated intensity of a single spot, as NAME=VALUE, from calibration.csv of a control with the
        same exposure. It needs --spot-sigma, and counts images that have only clusters.
    offset
        The shift of a probe's channel relative to the nuclear channel, as NAME=X,Y or NAME=X,Y,PLANES.
    ratio
        Two probes, such as HER2/CEP17, whose mean copy numbers and ratio are reported for each sample.
    spots
        Another tool's spot table, or a directory of them, in place of detection: PATH, or NAME=PATH.
    """
    try:
        offsets_px = {
            name: list(map(float, offset_text.split(",")))
            for name, offset_text in parse_pairs("--offset", offset).items()
        }
    except ValueError as error:
        raise UsageError("--offset must be NAME=X,Y in pixels, such as HES5=1.5,-0.5.") from error
    probes = parse_pairs("--probe", probe)
    sigmas_px = _parse_probe_numbers("--spot-sigma", spot_sigma, probes, "PX")
    intensities = _parse_probe_numbers("--spot-intensity", spot_intensity, probes, "VALUE")
    options |= _drop_none(threshold=threshold, faintest=faintest)
    with show_progress() as on_progress:
        signals = nuclens.fish(
            run,
            probes,
            spot_sigma_px=sigmas_px,
            spot_intensity=intensities,
            offsets_px=offsets_px,
            ratio=ratio,
            spots=_parse_probe_values("--spots", spots, probes),
            on_progress=on_progress,
            **options,
        )
    column_formats = {
        "sample": TEXT_FORMAT,
        "probe": TEXT_FORMAT,
        "selected_nuclei": "{:,.0f}",
        "share_with_signal": "{:.0%}",
        "mean_copies": "{:.2f}",
        "mean_cedt": "{:.3f}",
    }
    print_table(signals.samples.rename(columns={"n_nuclei": "selected_nuclei"}), column_formats)
    if signals.ratios is not None:
        ratio_formats = dict.fromkeys(("sample", "numerator", "denominator"), TEXT_FORMAT) | {
            "n_nuclei": "{:,.0f}"
        }
        print_table(
            signals.ratios, ratio_formats | dict.fromkeys(("ratio", "ratio_low", "ratio_high"), "{:.2f}")
        )
        print_line(
            "The copy numbers are not corrected for nuclei that sectioning truncated. They are no diagnosis."
        )
    selected_count = signals.samples.drop_duplicates("sample")["n_nuclei"].sum()
    nucleus_count = sum(image.nucleus_count for image in signals.run.images)
    print_line(
        f"{selected_count:,.0f} of {nucleus_count:,} nuclei are selected: {signals.run.manifest.selection}."
    )
    print_line(f"Check the spots in {signals.run.folder.report}. spots.csv is beside it.")
    return 1 if signals.run.spot_failures else 0


@register_command(SelectingOptions, "images", "workers")
def compare(
    run: Path,
    /,
    *,
    reference: str,
    samples: Path | None = None,
    measure: str = "cedt",
    min_nuclei: int | None = None,
    **options: Any,
) -> int:
    """Test which groups and samples have a gene repositioned, or differ in another measure.

    If no selection option is passed, the run's stored selection is used.

    Parameters
    ----------
    run
        A run directory. It needs spots, unless --measure is a column.
    reference
        The group to compare with, such as normal.
    samples
        A sample sheet with patient and group columns, which replaces the run's sample sheet.
    measure
        The radial position, cedt (the default) or nedt; copies; or any numeric column of nuclei.csv.
    min_nuclei
        The minimum number of selected nuclei with a signal that a sample needs for a verdict. By default, 50.
    """
    options |= _drop_none(min_nuclei=min_nuclei)
    with show_progress() as on_progress:
        comparison = nuclens.compare(
            run, reference, samples=samples, measure=measure, on_progress=on_progress, **options
        )
    _print_comparison(comparison)
    return 0


@register_command("workers")
def agree(
    run_a: Path,
    run_b: Path,
    /,
    *,
    output: OutputPath,
    reference: str | None = None,
    min_iou: float = 0.5,
    **options: Any,
) -> int:
    """Test whether two runs of the same images give the same positions and verdicts.

    Parameters
    ----------
    run_a
        The baseline run, such as a run of manual outlines.
    run_b
        The run to compare with the baseline run.
    output
        The directory for the tables and the report.
    reference
        The reference group for the verdicts. By default, the group from the last compare of either run.
    min_iou
        The minimum IoU at which two nuclei match. Random points are sampled in matched nuclei. By default,
        0.5.
    """
    with show_progress() as on_progress:
        agreement = nuclens.agree(
            run_a, run_b, output, reference=reference, min_iou=min_iou, on_progress=on_progress, **options
        )
    column_formats = {
        "points": TEXT_FORMAT,
        "measure": TEXT_FORMAT,
        "n_points": "{:,}",
        "correlation": "{:.3f}",
        "mean_absolute_error": "{:.3f}",
        "bias": "{:+.3f}",
    }
    print_table(agreement.summary[agreement.summary["shell"] == "all"], column_formats)
    print_line(f"{agreement.metadata.matched_count:,} of {agreement.metadata.sampled_count:,} nuclei match.")
    if len(agreement.verdicts):
        is_same = agreement.verdicts["same"]
        print_line(f"{is_same.sum()} of the {is_same.count()} verdicts that both runs decide are the same.")
    print_line(f"See {output / 'report.html'}")
    return 0


@register_command()
def demo(*, output: OutputPath = Path("nuclens-demo")) -> int:
    """Simulate a small FISH study and run every pipeline stage on it, offline.

    Parameters
    ----------
    output
        The directory for the simulated images and the results. By default, nuclens-demo.
    """
    with show_progress() as on_progress:
        comparison = nuclens.demo(output, on_progress=on_progress)
    from nuclens.api.gene_position import PLANTED_SHIFTS

    shifts = " and ".join(f"{shift:+.2f} for {gene}" for gene, shift in PLANTED_SHIFTS.items())
    print_line(f"This study is simulated. The planted shifts are {shifts}. Found from the images:")
    _print_comparison(comparison)
    return 0


def _parse_probe_values(
    option: str, arguments: Sequence[str], probe_names: Collection[str]
) -> dict[str, str]:
    """Parse NAME=VALUE `arguments` by probe name. One argument without a name applies to the other probes."""
    shared_values = [text for text in arguments if "=" not in text or Path(text).exists()]
    if len(shared_values) > 1:
        raise UsageError(
            f"{option} has {len(shared_values)} values without a probe. Pass each as NAME=VALUE."
        )
    named_values = parse_pairs(option, [text for text in arguments if text not in shared_values])
    return {name: value for value in shared_values for name in probe_names} | named_values


def _parse_probe_numbers(
    option: str, arguments: Sequence[str], probe_names: Collection[str], metavar: str
) -> dict[str, float]:
    """Return the result of `_parse_probe_values` as numbers. An error message calls a value `metavar`."""
    texts = _parse_probe_values(option, arguments, probe_names)
    try:
        return {name: float(text) for name, text in texts.items()}
    except ValueError as error:
        raise UsageError(f"{option} must be {metavar} or NAME={metavar}, such as HER2=2.5.") from error


def _drop_none(**options: object) -> dict[str, object]:
    """Return the `options` that are not None, so that the API function's defaults apply.

    The defaults are not imported here, because --help must not import the API functions.
    """
    return {name: value for name, value in options.items() if value is not None}


def _print_comparison(comparison: nuclens.Comparison) -> None:
    comparison_table = comparison.table
    notes = comparison_table["note"].map(lambda text: text and f"({text})")
    comparison_table = comparison_table.assign(
        verdict=comparison_table["verdict"] + " " + comparison_table["direction"] + notes
    )
    group_rows = comparison_table[comparison_table["level"] == "group"]
    column_formats = {"name": TEXT_FORMAT, "probe": TEXT_FORMAT, "n_patients": "{:,}"}
    column_formats |= dict.fromkeys(("shift", "shift_low", "shift_high"), "{:+.3f}")
    if len(group_rows):
        print_table(group_rows, column_formats | {"p_adjusted": "{:.2g}", "verdict": TEXT_FORMAT})
    for probe_name, sample_rows in comparison_table[comparison_table["level"] == "sample"].groupby(
        "probe", sort=False
    ):
        verdict_counts = Counter(sample_rows["verdict"].str.strip())
        print_line(
            f"Samples, {probe_name or sample_rows['measure'].iloc[0]!s}: "
            + ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts.items())
        )
    if unstable_count := (comparison_table["at_other_cut_offs"] != "").sum():
        print_line(
            f"{unstable_count} of the {len(comparison_table)} verdicts change with the quality cut-off."
        )
    print_line(f"The nuclei are {comparison.run.manifest.selection}.")
    print_line(f"Open {comparison.run.folder.report}")
