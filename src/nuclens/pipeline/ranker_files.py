"""Read a ranker file."""

import logging
from pathlib import Path

from nuclens.core.errors import UsageError, format_error
from nuclens.quality.ranker import Ranker, load_builtin_ranker

logger = logging.getLogger(__name__)

_MAX_RANKER_BYTES = 1 << 20


def read_ranker(path: Path | None) -> Ranker:
    """Return the ranker at `path`, or the built-in ranker if `path` is None, or raise `UsageError`."""
    if path is None:
        return load_builtin_ranker()
    try:
        with path.open("rb") as file:
            ranker = Ranker.from_json(file.read(_MAX_RANKER_BYTES), str(path))
    except OSError as error:
        raise UsageError(
            f"{path}: {format_error(error)}. Pass --ranker a file from `nuclens rank --fit`."
        ) from error
    if ranker.network_digest not in ("", load_builtin_ranker().network_digest):
        logger.warning("%s was fitted with an earlier network. Fit it again from its grades.", path)
    return ranker
