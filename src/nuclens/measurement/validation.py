"""Validate the arguments of the public array functions."""

from numbers import Integral

import numpy as np

from nuclens.core.array_types import LabelArray
from nuclens.core.errors import InputError, UsageError

MAX_LABEL = 2**32 - 1


def validate_integer(value: object, name: str, minimum: int) -> int:
    """Return `value` as a Python int, on which arithmetic cannot overflow.

    Raises a `UsageError` that names the parameter `name` unless `value` is an integer of at least `minimum`.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    return int(value)


def validate_labels(labels: object, name: str, max_label: int = 2**63 - 1) -> LabelArray:
    """Return `labels` as a 2D integer array in native byte order, with values from 0 to `max_label`.

    Raises an `InputError` that names the parameter `name` if `labels` is not a valid label image.
    """
    if np.ma.is_masked(labels):
        raise InputError(f"{name} has masked pixels. Pass {name}.filled(0).")
    label_array = np.asarray(labels)
    if label_array.ndim != 2 or not label_array.size:
        raise InputError(f"{name} has shape {label_array.shape}. Pass one non-empty 2D label image.")
    if label_array.dtype.kind == "b":
        raise InputError(f"{name} is a boolean mask. Label its objects first, with scipy.ndimage.label.")
    if label_array.dtype.kind not in "iu":
        raise InputError(f"{name} has dtype {label_array.dtype}. Pass a label image with an integer dtype.")
    dtype_info = np.iinfo(label_array.dtype)
    if dtype_info.min < 0 and label_array.min() < 0:
        raise InputError(f"{name} has the negative label {label_array.min()}. Use 0 for the background.")
    if dtype_info.max > max_label and label_array.max() > max_label:
        raise InputError(
            f"{name} has the label {label_array.max()}, above {max_label}. Renumber the objects."
        )
    return label_array.astype(label_array.dtype.newbyteorder("="), copy=False)
