"""Reading of masks from other tools and of ground-truth annotations as label images."""

from nuclens.masks.mask import Mask, MaskEncoding
from nuclens.masks.reader import is_vector_format, read_mask

__all__ = ["Mask", "MaskEncoding", "is_vector_format", "read_mask"]
