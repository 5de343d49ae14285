"""The single declaration of each option that several functions share: its name, type and description.

The command line derives its options and help from here, and `document_options` the functions' docstrings.
This module imports no numeric library, so that `nuclens --help` stays fast.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypedDict, get_args, get_type_hints

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]


class InputOptions(TypedDict, total=False):
    """The options that determine how images are read."""

    channel: Annotated[
        str | int | None,
        "The nuclear channel: its name, or its zero-based index. By default it is detected by name.",
    ]
    pixel_size_um: Annotated[float | None, "The pixel size in micrometres. It overrides the file metadata."]
    axes: Annotated[
        str | None, "The order of the axes, such as CYX or ZYX, if the file omits it or is wrong."
    ]
    pair: Annotated[
        str | None,
        "How files are grouped into an image: auto (the default), off, or a pattern such as "
        "'{image}_{channel}'.",
    ]
    channel_names: Annotated[
        Sequence[str] | PathLike | None,
        "A CSV, xlsx or text file with a name for each channel. The Python API also accepts a list of names.",
    ]
    check_content: Annotated[
        bool | None,
        "Reject masks, bright-field and inverted images, incomplete Zarr stores and unregistered cycles "
        "(the default), or process every image.",
    ]


class MethodOptions(TypedDict, total=False):
    """The options that determine how nuclei are segmented."""

    method: Annotated[
        str | None,
        "network (the default), accurate, fiji-like, cellprofiler-like, qupath-like, multistage, stardist, "
        "cellpose, mesmer, instanseg or a plug-in, with any settings, as in stardist:python=PATH; or a "
        "fusion, as in fuse:network+multistage.",
    ]
    diameter_px: Annotated[
        float | None,
        "The typical diameter of the nuclei, in pixels. By default it is estimated for each image.",
    ]
    tile_px: Annotated[
        int | None, "The maximum tile size in pixels. Smaller tiles use less memory but are slower."
    ]
    model: Annotated[PathLike | None, "A model that replaces the method's default model."]


class MeasuringOptions(TypedDict, total=False):
    """The options that determine what is measured, and how the pipeline is executed."""

    markers: Annotated[bool | None, "Measure every channel (the default), or only the nuclear channel."]
    expand_um: Annotated[
        float | None, "Also measure a ring of this width in micrometres, and the cell that it forms."
    ]
    positive: Annotated[
        Mapping[str, float] | None,
        "By channel or column, the minimum value of a marker-positive nucleus, as in Ki67=500 for its "
        "mean, or cell_mean_CD3=80.",
    ]
    samples: Annotated[
        PathLike | None, "A sample sheet (CSV or xlsx), whose columns are added to every nucleus."
    ]
    regions: Annotated[
        PathLike | None, "A directory with a QuPath GeoJSON file of named regions for each image."
    ]
    include: Annotated[Sequence[str] | None, "Keep only the nuclei in regions of these names or classes."]
    exclude: Annotated[
        Sequence[str] | None,
        "Omit the nuclei in regions of these names or classes. QuPath's Ignore class is always omitted.",
    ]
    ranker: Annotated[PathLike | None, "A fitted ranker file that replaces the default ranker."]
    scheduler: Annotated[str | None, "The address of a Dask scheduler, whose workers process the images."]
    config: Annotated[PathLike | None, "A run.json, whose settings are the defaults for omitted options."]


class ExecutionOptions(TypedDict, total=False):
    """The options that never change a result."""

    workers: Annotated[int | None, "The number of cores to use. By default, all."]
    on_progress: Annotated[
        Callable[[Any], None] | None, "Called with a `Progress` on each progress update, from any thread."
    ]


class SelectingOptions(TypedDict, total=False):
    """The options that select nuclei."""

    top: Annotated[int | None, "The number of highest-quality nuclei to select per sample."]
    min_quality: Annotated[float | None, "The minimum quality of a selected nucleus. By default, 0.5."]
    weighted: Annotated[bool, "Select all nuclei, each weighted by its quality."]
    where: Annotated[
        str | None, 'A filter that nuclei must match, such as "region = tumour and mean_Ki67 > 500".'
    ]


class LocatingOptions(TypedDict, total=False):
    """The options of functions that operate on an existing run."""

    images: Annotated[Paths | None, "Paths to search for the run's images, if they were moved."]


class RunOptions(InputOptions, MeasuringOptions, ExecutionOptions):
    """The options of `measure`."""


class SegmentOptions(RunOptions, MethodOptions):
    """The options of `segment`."""


OPTION_GROUPS = (
    InputOptions,
    MethodOptions,
    MeasuringOptions,
    SelectingOptions,
    LocatingOptions,
    ExecutionOptions,
)


def describe_options(group: type) -> dict[str, tuple[Any, str]]:
    """Return the type and the description of each option of `group`, by name."""
    return {
        name: (get_args(hint)[0], get_args(hint)[1])
        for name, hint in get_type_hints(group, include_extras=True).items()
    }


def document_options[Function: Callable[..., Any]](*groups: type) -> Callable[[Function], Function]:
    """Return a decorator that adds the options of `groups` to the end of a docstring's Parameters section.

    Options that the docstring already describes, or that the function does not accept, are skipped.
    """

    def decorate_function(function: Function) -> Function:
        leading_text, returns_heading, trailing_text = (inspect.getdoc(function) or "").partition(
            "\n\nReturns\n"
        )
        code = function.__code__
        takes_any_keyword = bool(code.co_flags & inspect.CO_VARKEYWORDS)
        parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for group in groups:
            for name, (_, description) in describe_options(group).items():
                if f"\n{name}\n" not in leading_text and (takes_any_keyword or name in parameter_names):
                    leading_text += f"\n{name}\n" + textwrap.indent(textwrap.fill(description, 100), "    ")
        function.__doc__ = leading_text + returns_heading + trailing_text
        return function

    return decorate_function


def select_given_options(options: Mapping[str, Any], declaration: type = InputOptions) -> dict[str, Any]:
    """Return the `options` that are not None. A name that `declaration` lacks raises `TypeError`."""
    valid_names = declaration.__annotations__
    for name in options:
        if name not in valid_names:
            raise TypeError(f"There is no option {name!r}. There are {', '.join(valid_names)}.")
    return {name: value for name, value in options.items() if value is not None}
