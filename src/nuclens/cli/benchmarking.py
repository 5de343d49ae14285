"""The commands that compare segmenters."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import nuclens
from nuclens.api.options import InputOptions
from nuclens.cli.app import OutputPath, StringList, parse_pairs, register_command
from nuclens.cli.terminal import TEXT_FORMAT, print_line, print_table, show_progress
from nuclens.core.errors import UsageError

_PAPER_DIRECTORY = Path("Fields")
"""The ground-truth directory that the benchmark paper's scripts use."""


@register_command(InputOptions, "diameter_px", "workers")
def benchmark(
    *,
    output: OutputPath,
    truth: Path | None = None,
    pred: StringList = (),
    images: StringList = (),
    method: StringList = (),
    protocol: Literal["standard", "gapped"] = "standard",
    tune: bool = False,
    samples: Path | None = None,
    by: StringList = (),
    **options: Any,
) -> int:
    """Score segmenters, with or without ground-truth annotations, and recommend one.

    Parameters
    ----------
    output
        The directory for the tables, figures and report.
    truth
        A directory of ground-truth masks named after their images, or in the benchmark paper's layout.
        If omitted, the methods are ranked by estimated scores.
    pred
        Another tool's masks, as NAME=DIRECTORY. Pass it once for each tool.
    images
        The image files or directories.
    method
        The methods to run, in the syntax of segment. By default, the network and all classical methods.
    protocol
        The scoring protocol: standard (the default), or gapped, as in the benchmark paper.
    tune
        Also score each classical method with settings that were optimized on the other regions.
    samples
        A sample sheet, which defines the strata and identifies regions from the same patient.
    by
        The sample sheet columns to stratify by. By default, every column that has 2 to 12 groups.
    """
    named_paths = [
        argument if "=" in argument else f"{Path(argument).resolve().name}={argument}" for argument in pred
    ]
    predictions = parse_pairs("--pred", named_paths)
    if truth is None and any(_PAPER_DIRECTORY.glob("*/ground_truth")):
        truth = _PAPER_DIRECTORY
    with show_progress() as on_progress:
        result = nuclens.benchmark(
            truth,
            output,
            predictions=predictions,
            images=images,
            methods=method,
            protocol=protocol,
            tune=tune,
            samples=samples,
            by=by,
            on_progress=on_progress,
            **options,
        )
    if isinstance(result, nuclens.Benchmark):
        _print_benchmark(result)
    else:
        _print_estimate(result)
    print_line(f"See {output / 'report.html'}")
    return 1 if result.failures else 0


@register_command(InputOptions, "diameter_px", "workers")
def sample(
    image: list[Path],
    /,
    *,
    output: OutputPath,
    count: int = 8,
    size: int | None = None,
    field: Sequence[str] = (),
    **options: Any,
) -> int:
    """Crop regions to annotate, from sparse tissue to dense, and the fields around them.

    Parameters
    ----------
    image
        The image files of fields or slides.
    output
        The directory for the crops. Several images may share it.
    count
        The number of regions for each image; by default 8. 0 crops the given fields only.
    size
        The side length of a region in pixels. By default 256, or more for large nuclei.
    field
        A field to crop, as X,Y,WIDTH,HEIGHT in pixels. The regions are then chosen within these fields.
    """
    fields = list(map(_parse_field, field))
    with show_progress() as on_progress:
        regions = nuclens.sample(
            image, output, count=count, size_px=size, fields=fields, on_progress=on_progress, **options
        )
    print_line(
        f"{len(regions)} regions are in {output / 'regions'}, and their fields in {output / 'fields'}."
    )
    if len(regions):
        print_line(f"Outline all nuclei of each region. Save the masks, named alike, in {output / 'truth'}.")
        print_line("Then pass that directory to `nuclens benchmark` as --truth, and the fields as --images.")
    return 0


def _parse_field(text: str) -> tuple[int, int, int, int]:
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*){3}", text):
        raise UsageError(f"--field {text} is not valid. Pass X,Y,WIDTH,HEIGHT as integers, in pixels.")
    x, y, width, height = map(int, text.split(","))
    return x, y, width, height


def _print_benchmark(benchmark_result: nuclens.Benchmark) -> None:
    overall_scores = benchmark_result.summary[benchmark_result.summary["stratum"] == "all"].sort_values(
        "f1", ascending=False
    )
    region_count = int(overall_scores["n_images"].iloc[0])
    noun = "region" if region_count == 1 else "regions"
    print_line(f"Mean F1 at IoU 0.5 over {region_count} {noun}, with its 95% interval:")
    print_table(
        overall_scores, {"method": TEXT_FORMAT} | dict.fromkeys(("f1", "f1_low", "f1_high"), "{:.3f}")
    )
    print_line(benchmark_result.recommendation.text)


def _print_estimate(estimate: nuclens.Estimate) -> None:
    column_formats = {
        "method": TEXT_FORMAT,
        "objects": "{:,}",
        "estimated_good": "{:,.0f}",
        "estimated_share": "{:.0%}",
        "estimated_f1": "{:.2f}",
    }
    print_table(estimate.summary, column_formats)
    print_line(estimate.advice)
