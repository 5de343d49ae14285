"""Validation of public API arguments, and their conversion to built-in Python types."""

from numbers import Integral, Real

import numpy as np

from nuclens.core.errors import UsageError


def to_integer(option: str, value: object) -> int:
    """Return `value` as an int. Raise `UsageError`, naming `option`, for a boolean or a non-integer."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value).is_integer():
        raise UsageError(f"{option} must be an integer; got {value!r}.")
    return int(float(value))


def to_number(option: str, value: object) -> float:
    """Return `value` as an int or a float. Raise `UsageError`, naming `option`, for any other type."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise UsageError(f"{option} must be a number; got {value!r}.")
    return int(value) if isinstance(value, Integral) else float(value)


def to_boolean(option: str, value: object) -> bool:
    """Return `value` as a bool. Raise `UsageError`, naming `option`, for anything but a boolean, 0 or 1.

    Strings are rejected because "no" would evaluate to true.
    """
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise UsageError(f"{option} must be True or False; got {value!r}.")
    return bool(value)
