"""Just-in-time compilation with the Numba options that all kernels use."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call, with a disk cache. The compiled kernel releases the GIL."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # Caching fails if the package and user cache directories are both read-only, as in some containers.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)
