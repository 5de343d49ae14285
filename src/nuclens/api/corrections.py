"""See and correct the outlines of a run: `view` and `correct`."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nuclens.api.inputs import open_pipeline, to_path
from nuclens.api.options import ExecutionOptions, LocatingOptions, PathLike, Paths, document_options
from nuclens.core.arguments import to_boolean
from nuclens.core.array_types import Array, ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.corrections.edited_masks import EditedMask
from nuclens.measurement.validation import MAX_LABEL, validate_labels
from nuclens.pipeline.run_correction import (
    Correction,
    MaskSource,
    match_masks,
    save_corrections,
    undo_corrections,
)
from nuclens.runs.run import Run

_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")


@document_options(LocatingOptions)
def view(
    run: Run | PathLike, image: str | None = None, *, images: Paths | None = None, block: bool = True
) -> Any:
    """Open a run in napari, to inspect and correct its outlines. This function requires the `view` extra.

    Parameters
    ----------
    run
        A run, or its directory. It is locked only while corrections are saved.
    image
        The id of the image to show first. By default, the first image of the run.
    block
        Whether to return only when the window is closed. In IPython and Jupyter the function never blocks.

    Returns
    -------
    napari.Viewer
        The viewer.

    Raises
    ------
    UsageError
        If napari or a display is missing, `run` is not a finished run, or it has no such image.
    InputError
        If the image is missing or has changed, or its label file was edited.
    """
    with open_pipeline(run, images) as pipeline:  # An invalid argument is reported before the slow import.
        image_id = None if image is None else pipeline.run.get_image(image).id
    if not find_spec("napari"):
        raise UsageError(
            "The viewer needs the 'view' extra. Install it as the README describes under Extras."
        )
    # Without a display, Qt aborts the process.
    if sys.platform == "linux" and not any(map(os.environ.get, _DISPLAY_VARIABLES)):
        raise UsageError("There is no display. Run `nuclens view` on a desktop, or connect with `ssh -X`.")
    import napari

    viewer = napari.Viewer(title=f"nuclens: {pipeline.run.folder.path.resolve().name}")
    try:
        _, widget = viewer.window.add_plugin_dock_widget("nuclens", "Correct outlines")
        widget.open_run(run, image_id, images)
    except BaseException:
        viewer.close()
        raise
    if block:
        napari.run()
    return viewer


@document_options(LocatingOptions, ExecutionOptions)
def correct(
    run: Run | PathLike,
    masks: PathLike | Mapping[str, Array | EditedMask] | None = None,
    *,
    image: str | None = None,
    undo: bool = False,
    force: bool = False,
    images: Paths | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> Correction:
    """Store the outlines that were added, changed or deleted in edited masks, and update the run's results.

    Unchanged nuclei keep their labels and grades. Added and changed ones have the `origin` "manual" and a
    quality of 1. Label files that were edited within the run are always imported too.

    Parameters
    ----------
    run
        A run, or its directory.
    masks
        A mask or a directory of masks, each named after its image and containing all its nuclei: label
        images, ImageJ ROIs or GeoJSON. Alternatively, 2D integer label arrays by image id.
    image
        The id of the image to which the only mask belongs, or whose corrections to undo.
    undo
        Whether to undo the latest call that saved corrections, instead of importing masks.
    force
        Whether to accept a mask that is binary, or that lacks most nuclei of its image.

    Returns
    -------
    Correction
        The updated run, and the nuclei that were added, changed and deleted.

    Raises
    ------
    UsageError
        If the arguments conflict, or there is nothing to undo.
    InputError
        If a mask is invalid, has the wrong shape or matches no image, or its image is missing. The run is
        then unchanged.
    """
    from nuclens.reporting.run_outputs import write_run_outputs  # Slow to import.

    undo = to_boolean("--undo", undo)
    force = to_boolean("--force", force)
    if undo and masks is not None:
        raise UsageError("Pass either --masks or --undo.")
    if image is not None and not undo and (masks is None or isinstance(masks, Mapping)):
        raise UsageError("--image applies to a mask file or to --undo. Pass one of them.")
    with open_pipeline(run, images, workers, on_progress, lock=True, update=False) as pipeline:
        if image is not None:
            image = pipeline.run.get_image(image).id
        if undo:
            pipeline, changes = undo_corrections(pipeline, image)
        else:
            sources = _resolve_masks(pipeline.run, masks, image)
            pipeline, changes = save_corrections(pipeline, sources, force=force)
        return Correction(write_run_outputs(pipeline).run, changes)


def _resolve_masks(
    run: Run, masks: PathLike | Mapping[str, Array | EditedMask] | None, image_id: str | None
) -> dict[str, MaskSource]:
    if masks is None:
        return {}
    if not isinstance(masks, Mapping):
        return match_masks(run, to_path(masks), image_id)
    sources: dict[str, MaskSource] = {}
    for key, labels in masks.items():
        name = f"masks[{key!r}]"
        if not isinstance(labels, EditedMask):
            labels = EditedMask(Path(name), validate_labels(labels, name, MAX_LABEL))
        sources[run.get_image(key).id] = labels
    return sources
