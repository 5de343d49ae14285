"""The application object, and the command-line form of the options that `api.options` declares."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

from cyclopts import App, Parameter

import nuclens
from nuclens.api.options import OPTION_GROUPS, PathLike, Paths, describe_options
from nuclens.core.errors import UsageError
from nuclens.core.option_names import format_flag

app = App(
    name="nuclens",
    help=nuclens.__doc__,
    version=nuclens.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

OutputPath = Annotated[Path, Parameter(name=["--output", "-o"])]
StringList = Annotated[Sequence[str], Parameter(consume_multiple=True)]


def parse_pairs(option: str, arguments: Sequence[str]) -> dict[str, str]:
    """Parse NAME=VALUE `arguments` into a dict. An argument without "=" is both name and value."""
    pairs = {argument.partition("=")[0].strip(): argument.split("=", 1)[-1].strip() for argument in arguments}
    if len(pairs) < len(arguments):
        raise UsageError(f"Two values of {option} have one name. Give each its own name, as NAME=VALUE.")
    return pairs


_COMMAND_LINE_TYPES: dict[object, Any] = {
    str | int | None: str,
    PathLike | None: Path,
    Sequence[str] | PathLike | None: Path,
    Paths | None: StringList,
    Sequence[str] | None: StringList,
    Mapping[str, float] | None: StringList,
}
"""Maps the type of an option in the Python API to its command-line type, if the two differ."""


def register_command[Function: Callable[..., int]](
    *shared_options: type | str,
) -> Callable[[Function], Function]:
    """Return a decorator that adds a command, whose docstring is its help.

    Parameters
    ----------
    shared_options
        Groups from `api.options`, or the names of single options. The command's `**options` receives the
        options that the user passes, under their Python names.
    """
    annotations = {}
    for group in OPTION_GROUPS:
        for name, (python_type, description) in describe_options(group).items():
            if group in shared_options or name in shared_options:
                parameter = Parameter(
                    name=format_flag(name),
                    help=description,
                    group=group.__name__.removesuffix("Options") if group in shared_options else "Parameters",
                    negative=format_flag(f"no_{name}") if name in ("markers", "check_content") else (),
                )
                annotations[name] = Annotated[_COMMAND_LINE_TYPES.get(python_type, python_type), parameter]

    def decorate_function(function: Function) -> Function:
        if annotations:
            options_type = TypedDict("options_type", annotations, total=False)  # type: ignore[misc]
            function.__annotations__["options"] = Unpack[options_type]
        app.command(function)
        return function

    return decorate_function
