"""The stage of `fish`: detect or import the spots of every image of a run."""

from collections.abc import Sequence

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.gene_position.probes import check_probe_channels
from nuclens.gene_position.settings import Probe
from nuclens.measurement.schema import HASH_COLUMN
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.pipeline.selection import drop_invalid_filter
from nuclens.quality.features import find_required_groups
from nuclens.runs.image_locator import ImageChangedError
from nuclens.runs.manifest import SPOT_STAGES, ProcessedImage, Stage
from nuclens.runs.run import Run


def update_spots(pipeline: RunPipeline, probes: Sequence[Probe]) -> RunPipeline:
    """Replace the run's probes by `probes`, detect their spots, and drop the earlier comparison.

    An image that is missing, unreadable or lacks a probe's channel gets a `spot_error`, and has no spots.

    Raises
    ------
    UsageError
        If a probe names a valid channel in no image, or different dyes in different images.
    InputError
        If the nuclear channel of an image has changed, or every image fails.
    """
    stored_run = pipeline.run
    errors = check_probe_channels(
        probes, ((image.id, image.channel_names, image.nuclear_channel.value) for image in stored_run.images)
    )
    located_images = []
    for image in stored_run.images:
        try:
            located_images.append(pipeline.locator.refresh_record(pipeline.locator.relocate_record(image)))
        except ImageChangedError:
            raise
        except InputError as error:
            errors[image.id] = str(error)
    stale_stages = set(SPOT_STAGES)
    if "fish" in find_required_groups(stored_run.manifest.ranker.features):
        stale_stages.add(Stage.QUALITY)
    images = [
        image.model_copy(update={"spot_error": None}) for image in located_images if image.id not in errors
    ]
    run = stored_run.with_images(images).with_manifest(probes=tuple(probes), comparison=None)
    pipeline, table_errors = pipeline.with_run(run).try_update_tables(images, stale_stages)
    errors |= {image_id: str(error) for image_id, error in table_errors.items()}
    if len(errors) == len(stored_run.images):
        raise InputError(next(iter(errors.values())))
    run = pipeline.run.with_images(
        image.without_stages(SPOT_STAGES).model_copy(update={"spot_error": errors[image.id]})
        for image in stored_run.images
        if image.id in errors
    )
    _check_nuclear_pixels(stored_run, run)
    return pipeline.with_run(drop_invalid_filter(run))


def _check_nuclear_pixels(stored_run: Run, updated_run: Run) -> None:
    """Raise `InputError` if a nucleus has different pixels in a remeasured image that has no checksum."""

    def read_hashes(run: Run, image: ProcessedImage) -> Array:
        return np.sort(
            run.open_table(image, image.measurement_stage).read_columns([HASH_COLUMN])[HASH_COLUMN]
        )

    for stored_image, updated_image in zip(stored_run.images, updated_run.images, strict=True):
        if (
            stored_image.nuclear_checksum is None
            and stored_image.mtime_hash != updated_image.mtime_hash
            and not np.array_equal(
                read_hashes(stored_run, stored_image), read_hashes(updated_run, updated_image)
            )
        ):
            raise InputError(f"{stored_image.files[0]} has changed since it was segmented. Segment it again.")
