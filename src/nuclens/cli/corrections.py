"""The commands that show and correct the outlines of a run."""

from pathlib import Path
from typing import Any

import nuclens
from nuclens.cli.app import register_command
from nuclens.cli.terminal import print_line, show_progress


@register_command("images")
def view(run: Path, /, *, image: str | None = None, **options: Any) -> int:
    """Open a run in napari, to inspect and correct its outlines.

    Parameters
    ----------
    run
        The run directory.
    image
        The id of the image to show first.
    """
    nuclens.view(run, image, **options)
    return 0


@register_command("images", "workers")
def correct(
    run: Path,
    /,
    *,
    masks: Path | None = None,
    image: str | None = None,
    undo: bool = False,
    force: bool = False,
    **options: Any,
) -> int:
    """Import outlines that were edited in napari, Fiji or QuPath, and update the results.

    Parameters
    ----------
    run
        The run directory. Label files that were edited within it are imported too.
    masks
        A mask or a directory of masks, each named after its image and with all its nuclei: label images,
        ImageJ ROIs or GeoJSON.
    image
        The id of the image to which the only mask belongs, or whose corrections to undo.
    undo
        Undo the latest command that saved corrections.
    force
        Accept a mask that is binary, or that lacks most nuclei of its image.
    """
    with show_progress() as on_progress:
        correction = nuclens.correct(
            run, masks, image=image, undo=undo, force=force, on_progress=on_progress, **options
        )
    print_line(f"Undone: {correction}" if undo else str(correction))
    return 0
