"""The command that fine-tunes the network."""

from math import isnan
from pathlib import Path
from typing import Any, Literal

import nuclens
from nuclens.api.options import InputOptions
from nuclens.cli.app import OutputPath, StringList, register_command
from nuclens.cli.terminal import TEXT_FORMAT, print_line, print_table, show_progress


@register_command(InputOptions, "diameter_px", "workers")
def train(
    *,
    output: OutputPath,
    images: StringList = (),
    labels: Path | None = None,
    complete: bool = False,
    run: Path | None = None,
    method: Literal["network", "accurate"] = "network",
    model: Path | None = None,
    minutes: float = 5,
    steps: int | None = None,
    **options: Any,
) -> int:
    """Fine-tune the network on your own nuclei, and evaluate it on a holdout set.

    Parameters
    ----------
    output
        The output path of the fine-tuned model, such as model.onnx.
    images
        The annotated images, or the new location of the images of --run.
    labels
        A directory of masks of these images, or of regions in them. Unannotated pixels are ignored.
    complete
        Declare that the masks outline every nucleus. Other detected objects are used as background examples.
    run
        A reviewed or corrected run. Its manual outlines and those that were graded good are annotations.
    method
        The network to train: network (the default) or accurate.
    model
        An ONNX file with the initial weights. By default, the built-in model.
    minutes
        The training time limit in minutes. By default, 5.
    steps
        The number of optimizer steps. It overrides --minutes, and makes the result reproducible.
    """
    with show_progress() as on_progress:
        training = nuclens.train(
            output,
            images=images,
            labels=labels,
            complete=complete,
            run=run,
            method=method,
            model=model,
            minutes=minutes,
            steps=steps,
            on_progress=on_progress,
            **options,
        )
    _print_scores(training)
    if training.gained:
        flags = [] if method == "network" else [f"--method {method}"]
        if "diameter_px" in options:
            flags.append(f"--diameter {options['diameter_px']}")
        flags.append(f"--model {output}")
        print_line(f"The model has improved. To use it, pass `nuclens segment` {' '.join(flags)}")
        return 0
    if isnan(training.f1.low):
        print_line("Nothing was gained that so few held-out nuclei could show. Annotate more.")
    elif min(training.f1.high, training.mean_f1.high) < 0:
        print_line("Nothing was gained: the model has become worse.")
    else:
        print_line("Nothing was gained beyond chance.")
    print_line(f"{output} is written, but keep to the model that you had.")
    if labels is None:
        print_line("A model cannot beat its own outlines. To judge it fairly, pass --labels too.")
    return 0


def _print_scores(training: nuclens.Training) -> None:
    regions = training.regions
    print_table(
        regions.assign(use=regions["held_out"].map({True: "held out", False: "learnt"})),
        {"region": TEXT_FORMAT, "nuclei": "{:,}", "use": TEXT_FORMAT, "extent": TEXT_FORMAT},
    )
    holdout_count = regions["nuclei"][regions["held_out"]].sum()
    print_line(f"After {training.steps:,} steps, on {holdout_count:,} held-out nuclei:")
    for metric_name, score_change in {
        "F1 at IoU 0.5": training.f1,
        "Mean F1, IoU 0.5 to 0.9": training.mean_f1,
    }.items():
        line = f"  {metric_name:<25}{score_change.before:.3f} before, {score_change.after:.3f} after"
        if not isnan(score_change.low):
            line += f" (90% interval of the gain: {score_change.low:+.3f} to {score_change.high:+.3f})"
        print_line(line)
