"""The exception classes of nuclens. A message is one line that states the input, the cause and the fix."""

_MAX_MESSAGE_LENGTH = 160


class NuclensError(Exception):
    """Base class of the errors that a user can correct."""


class InputError(NuclensError):
    """One file or array is unreadable or ambiguous. A batch continues with its other images."""


class ProcessingError(InputError):
    """A method failed on an array. The caller adds the image id to the message."""


class UsageError(NuclensError):
    """An argument or option is invalid, so processing does not start."""


def format_error(error: BaseException) -> str:
    """Return the message of a third-party exception as a short, single-line phrase without a final period."""
    message = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(message.split()).rstrip(".")[:_MAX_MESSAGE_LENGTH]
