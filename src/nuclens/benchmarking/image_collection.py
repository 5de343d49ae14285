"""Find and read the image that contains an annotated region."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nuclens.core.array_types import Array, Shape, Window
from nuclens.core.errors import InputError
from nuclens.core.windows import expand_window, get_full_window, to_local_window
from nuclens.images.discovery import ImageSource
from nuclens.images.name_matching import ImageIndex, strip_mask_affixes
from nuclens.io.files import normalize_name, strip_extension
from nuclens.io.temporary_arrays import is_slide
from nuclens.masks.annotated_regions import AnnotatedRegion

_SLIDE_MARGIN_PX = 512
"""The margin that is read around a region of a slide. Segmenting a whole slide per region costs too much."""


@dataclass(frozen=True)
class FieldView:
    """The nuclear channel of a field, with the position of one annotated region in it.

    Attributes
    ----------
    cache_key
        The image id and `field_window`. Regions in the same field have equal keys.
    pixels
        The nuclear channel, of shape (rows, columns).
    pixel_size_um
        The pixel size, or None if the image is not calibrated.
    region_window
        The position of the region in `pixels`.
    field_window
        The position of `pixels` in the image.
    """

    cache_key: tuple[str, Window]
    pixels: Array
    pixel_size_um: float | None
    region_window: Window
    field_window: Window

    @property
    def region_pixels(self) -> Array:
        """The nuclear channel within the region."""
        return self.pixels[self.region_window]


def list_image_files(image_sources: Sequence[ImageSource]) -> list[Path]:
    """Return the files of `image_sources`, except those whose names identify them as masks.

    Image discovery also returns the masks that are stored in the same directory as the images.
    """
    normalized_names = {
        path: normalize_name(strip_extension(path.name)) for source in image_sources for path in source.files
    }
    return [
        path
        for path, name in normalized_names.items()
        if strip_mask_affixes(name) == name.removesuffix("_component_data")
    ]


class ImageCollection:
    """Images indexed by id and by file name, with a cache of the most recently read field.

    Parameters
    ----------
    image_sources
        The discovered images.
    mask_paths
        Files that are known to be masks. An image source that includes any of these files is excluded.
    """

    def __init__(self, image_sources: Sequence[ImageSource], mask_paths: Iterable[Path] = ()) -> None:
        excluded_paths = {path.resolve() for path in mask_paths}
        sources = [
            source
            for source in image_sources
            if excluded_paths.isdisjoint(path.resolve() for path in source.files)
        ]
        self._index = ImageIndex((source.id, source.files, source) for source in sources)
        self._cached_view: FieldView | None = None

    def find_image(
        self, region: AnnotatedRegion, shape: Shape | None
    ) -> tuple[ImageSource, tuple[int, int] | None]:
        """Find the image that contains `region`, whose `shape` is `(height, width)`, or None if unknown.

        Returns
        -------
        source
            The matching image.
        origin
            The (row, column) of the region in the image, or None if the image has the region's name.

        Raises
        ------
        InputError
            If no image matches, or more than one does.
        """
        matching_sources, origin = region.find_sources(self._index, shape)
        if len({source.id for source in matching_sources}) != 1:
            cause = (
                f"both {matching_sources[0].id} and {matching_sources[-1].id} match it"
                if matching_sources
                else "no image has that name"
            )
            raise InputError(f"{region.id}: {cause}. Name each ground-truth mask after its image.")
        return matching_sources[0], origin

    def infer_region_shape(self, region: AnnotatedRegion) -> Shape:
        """Return `(height, width)` in pixels of the image that has the same name as `region`.

        Raises
        ------
        InputError
            If no unique image matches, or the region is only a part of the image.
        """
        source, origin = self.find_image(region, None)
        if origin is not None or region.files_span_field:
            raise InputError(
                f"{region.truth_path}: the size of the region is unknown. "
                "End the file name with the position and size, as in _x0_y0_w256_h256."
            )
        return source.open_image().info.shape

    def read_field(self, region: AnnotatedRegion, shape: Shape) -> FieldView:
        """Read the field that contains `region`, whose `shape` is `(height, width)`.

        The field is the entire image or, in a slide, the region with a margin.

        Raises
        ------
        InputError
            If no unique image matches, the image cannot be read, or the region exceeds its bounds.
        """
        source, origin = self.find_image(region, shape)
        with source.open_image() as image:
            image_shape = image.info.shape
            region_window = region.get_window(source.files[0], image_shape, origin, shape)
            if is_slide(image_shape):
                field_window = expand_window(region_window, _SLIDE_MARGIN_PX, image_shape)
            else:
                field_window = get_full_window(image_shape)
            cache_key = (source.id, field_window)
            if self._cached_view is None or self._cached_view.cache_key != cache_key:
                self._cached_view = FieldView(
                    cache_key,
                    image.nuclear[field_window],
                    image.info.pixel_size_um.value,
                    region_window,
                    field_window,
                )
        return replace(self._cached_view, region_window=to_local_window(region_window, field_window))
