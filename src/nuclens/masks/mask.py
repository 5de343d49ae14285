"""The result type that all mask decoders return."""

from dataclasses import dataclass
from enum import Enum, auto

from nuclens.core.array_types import Array, LabelArray


class MaskEncoding(Enum):
    """The ways in which a mask file can represent objects."""

    LABELS = auto()
    """Every object has a distinct pixel value, which is preserved as its label."""
    BINARY = auto()
    """The objects are the connected components of the foreground."""
    INVERTED_BINARY = auto()
    """The objects are the connected components of the lower of two values."""
    REPEATED_VALUES = auto()
    """The objects are connected regions of equal value, and several objects have the same value."""
    COLOR_CODED = auto()
    """The objects are connected regions of equal color."""
    ALPHA = auto()
    """The objects are the connected components of the thresholded alpha channel."""
    POLYGONS = auto()
    """The objects are ImageJ ROIs or GeoJSON polygons."""


@dataclass(frozen=True)
class Mask:
    """A mask that has been decoded to a label image.

    Attributes
    ----------
    value
        The uint32 labels, of shape (height, width).
    source
        A description of how the file was interpreted, for display.
    encoding
        The representation of the objects in the file.
    annotated_area
        A boolean mask of the area in which nuclei were annotated, if the file delimits one.
    background_value
        The pixel value of a grayscale mask that was replaced by 0 before decoding.
    """

    value: LabelArray
    source: str
    encoding: MaskEncoding
    annotated_area: Array | None = None
    background_value: int = 0
