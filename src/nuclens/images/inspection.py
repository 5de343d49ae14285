"""The account of how discovered images and files would be read, without segmenting them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nuclens.core.errors import InputError
from nuclens.images.content_checks import check_image_content
from nuclens.images.discovery import Discovery
from nuclens.images.image import ImageInfo


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`: the metadata of each readable image, and what becomes of every file.

    Attributes
    ----------
    images
        For each readable image, its `id`, `shape`, `channel_names`, `nuclear_channel`, `pixel_size_um` and
        `location`.
    failures
        The error message of each image that is unreadable or ambiguous, by id.
    files
        By image id, including failures, each file of the image and its role: a channel name, `pixels` or
        `linked`. A linked file is metadata, or a further file of an OME-TIFF dataset.
    skipped
        The files and directories that are not read, by reason.
    warnings
        The irregularities that bear on the results, such as a channel that some images lack.
    """

    images: list[ImageInfo]
    failures: dict[str, str]
    files: dict[str, dict[Path, str]]
    skipped: dict[str, list[Path]]
    warnings: Sequence[str]


def inspect_images(discovery: Discovery, *, check_content: bool) -> Inspection:
    """Open each image of `discovery`, and check its pixels if `check_content` is true.

    The pixels of a plate's images are never checked, because reading thousands of files takes minutes.
    """
    skipped = {reason.value: paths for reason, paths in discovery.skipped_files.items()}
    inspection = Inspection([], {}, {}, skipped, discovery.warnings)
    for source in discovery.sources:
        roles = dict.fromkeys(source.files, "pixels") | dict.fromkeys(source.linked_files, "linked")
        roles |= {
            path: part.channel for path, part in zip(source.files, source.parts, strict=False) if part.channel
        }
        inspection.files[source.id] = roles
        try:
            with source.open_image() as image:
                if check_content and not source.location.well:
                    check_image_content(image)
            inspection.images.append(image.info)
        except InputError as error:
            inspection.failures[source.id] = str(error)
    return inspection
