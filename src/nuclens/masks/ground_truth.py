"""Read the ground-truth mask of an annotated region."""

from collections.abc import Callable

from nuclens.core.array_types import Shape
from nuclens.masks import Mask, is_vector_format, read_mask
from nuclens.masks.annotated_regions import AnnotatedRegion
from nuclens.masks.discovery import check_mask_shape


def read_ground_truth(
    region: AnnotatedRegion, infer_shape: Callable[[AnnotatedRegion], Shape | None]
) -> Mask:
    """Read the ground-truth mask of `region`.

    Parameters
    ----------
    region
        The annotated region.
    infer_shape
        Returns the `(height, width)` of a region, or None if it is unknown. It is called only for a vector
        file whose name specifies no size, because vector formats do not store the image size.

    Raises
    ------
    InputError
        If the file cannot be read, or its size differs from the size in its name.
    """
    expected_shape = region.location.shape
    raster_shape = None
    if is_vector_format(region.truth_path):
        raster_shape = expected_shape or infer_shape(region)
    ground_truth_mask = read_mask(region.truth_path, raster_shape)
    if expected_shape:
        check_mask_shape(region.truth_path, ground_truth_mask.value.shape, expected_shape, "its name says")
    return ground_truth_mask
