"""Convert the keyword options of an API call to a run's `Settings`."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from nuclens.api.inputs import to_path
from nuclens.api.options import InputOptions, select_given_options
from nuclens.core.errors import UsageError
from nuclens.pipeline.segmenter_registry import MethodSpec
from nuclens.runs.manifest_store import read_config
from nuclens.runs.settings import Settings

_IMAGE_SPECIFIC_OPTIONS = ("samples", "regions", "include", "exclude")


def resolve_settings(
    options: Mapping[str, Any], declaration: type = InputOptions, **defaults: Any
) -> Settings:
    """Return the settings of a call's `options`, which override `defaults`."""
    setting_names = {field.name for field in fields(Settings)}
    given_options = select_given_options(options, declaration)
    return Settings.from_options(
        defaults | {name: given_options[name] for name in given_options.keys() & setting_names}
    )


def read_config_options(
    options: Mapping[str, Any], declaration: type, image_ids: Collection[str] | None = None
) -> dict[str, Any]:
    """Return the settings in the run.json at `options["config"]` that are keys of `declaration`.

    That run's sample sheet and regions apply only if it shares one of `image_ids`.

    Raises
    ------
    UsageError
        If the file names a Python interpreter. An untrusted config file must not start programs.
    """
    if not options.get("config"):
        return {}
    config = read_config(to_path(options["config"]))
    stored_options = {
        name: value for name, value in vars(config.settings).items() if name in declaration.__annotations__
    }
    if options.get("method") is not None:
        stored_options.pop("model", None)
    elif "method" in stored_options and MethodSpec.from_text(stored_options["method"]).names_interpreter:
        raise UsageError(
            f"{options['config']} names a program to run. "
            f"To run it, pass --method {stored_options['method']} yourself."
        )
    if image_ids is not None and {image.id for image in config.inputs}.isdisjoint(image_ids):
        return stored_options | dict.fromkeys(_IMAGE_SPECIFIC_OPTIONS)
    return stored_options
