"""The registry of segmentation methods, and the parser of `--method`."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Self, get_args, get_type_hints

from nuclens.core.errors import UsageError, format_error
from nuclens.quality.fusion import FUSION_METHOD, FusionSegmenter
from nuclens.segmentation.base import Segmenter
from nuclens.segmentation.classical.algorithms import CLASSICAL_ALGORITHMS
from nuclens.segmentation.classical.segmenter import ClassicalSegmenter
from nuclens.segmentation.external.segmenter import ExternalSegmenter
from nuclens.segmentation.external.worker_client import (
    EXTERNAL_METHODS,
    ExternalProcess,
    compute_model_digest,
)
from nuclens.segmentation.network.presets import DEFAULT_METHOD, NETWORK_PRESETS
from nuclens.segmentation.network.segmenter import NetworkSegmenter

PLUGIN_ENTRY_POINT_GROUP = "nuclens.methods"
_NUMBER_PATTERN = re.compile(r"\d+\.?\d*|\.\d+")
_MAX_CLASSICAL_PARAMETER = 10


@dataclass(frozen=True)
class MethodSpec:
    """A method with its settings, written as NAME or NAME:key=value,key=value.

    Attributes
    ----------
    label
        The method's name in results.
    members
        The member methods of a fusion.
    """

    name: str
    options: Mapping[str, str]
    label: str
    members: tuple[MethodSpec, ...] = ()

    @property
    def names_interpreter(self) -> bool:
        """Whether this method or a member has a `python` setting, which names an executable to run."""
        return "python" in self.options or any(member.names_interpreter for member in self.members)

    @property
    def model_path(self) -> Path | None:
        """The file or directory of the `model` setting."""
        return Path(self.options["model"]).expanduser() if "model" in self.options else None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the value of `--method`, or raise `UsageError`."""
        name, _, settings_text = text.partition(":")
        name = name.strip().lower()
        if name == FUSION_METHOD:
            return cls._from_fusion_text(settings_text)
        pairs = [pair.partition("=") for pair in re.split(r",\s*(?=\w+=)", settings_text) if pair]
        options = {key.strip(): value.strip() for key, _, value in pairs}
        if len(options) < len(pairs) or not all(options.values()):
            raise UsageError(f"--method {text} is not valid. Write NAME or NAME:key=value,key=value.")
        # Include the model name, to distinguish custom weights from the published ones.
        default_label = f"{name} ({Path(options['model']).name})" if "model" in options else name
        label = options.pop("name", default_label)
        return cls(name, options, label)

    def with_model(self, model_path: Path | None) -> Self:
        """Return a copy with `model_path` as its `model` setting, or `self` if `model_path` is None."""
        return (
            self if model_path is None else replace(self, options={**self.options, "model": str(model_path)})
        )

    @classmethod
    def _from_fusion_text(cls, text: str) -> Self:
        """Parse the text after `fuse:`. A member's `name=` setting becomes the label of the fusion."""
        member_texts = re.split(r"\+(?=\s*[a-zA-Z][\w-]*\s*(?:[:+]|$))", text)
        if len(member_texts) == 1 and (not text or text.lstrip().startswith("name=")):
            member_texts = [f"{DEFAULT_METHOD}:{text}", *CLASSICAL_ALGORITHMS]
        # After a member's settings, `:name=` is equivalent to `,name=`.
        member_texts = [re.sub(r"(=.*):name=", r"\1,name=", member_text) for member_text in member_texts]
        members = tuple(map(cls.from_text, member_texts))
        custom_names = [
            member.label
            for member, member_text in zip(members, member_texts, strict=True)
            if re.search(r"[:,]\s*name\s*=", member_text)
        ]
        if len(custom_names) > 1:
            raise UsageError(
                f"{FUSION_METHOD} takes one name; got {', '.join(custom_names)}. Pass name= once, at the end."
            )
        return cls(FUSION_METHOD, {}, custom_names[0] if custom_names else FUSION_METHOD, members)


def load_segmenter(method: MethodSpec, worker_count: int) -> Segmenter:
    """Return the segmenter of a built-in method or a plug-in, which uses up to `worker_count` cores.

    The caller closes it. An unknown method or an invalid setting raises `UsageError`.
    """
    return METHOD_LOADERS.get(method.name, _load_plugin)(method, worker_count)


def _load_network(method: MethodSpec, worker_count: int) -> Segmenter:
    _check_option_names(method, ["model"])
    return NetworkSegmenter(method.model_path, worker_count, method.name)


def _load_classical(method: MethodSpec, worker_count: int) -> Segmenter:
    algorithm_type = CLASSICAL_ALGORITHMS[method.name]
    _check_option_names(method, [field.name for field in fields(algorithm_type)])
    parameters: dict[str, Any] = {}
    for key, value_text in method.options.items():
        choices = get_args(get_type_hints(algorithm_type)[key])
        if value_text in choices:
            parameters[key] = value_text
        elif not choices and 0 < _parse_number(value_text) <= _MAX_CLASSICAL_PARAMETER:
            parameters[key] = float(value_text)
        else:
            expected = " or ".join(choices) or (
                f"a number above 0 and up to {_MAX_CLASSICAL_PARAMETER}; lengths are in diameters"
            )
            raise UsageError(f"{method.name}: {key}={value_text} is not valid. Pass {expected}.")
    return ClassicalSegmenter(method.name, algorithm_type(**parameters), worker_count)


def _load_fusion(method: MethodSpec, worker_count: int) -> Segmenter:
    if len(method.members) < 2 or method.options or any(member.members for member in method.members):
        raise UsageError(
            f"{FUSION_METHOD} joins two methods or more, and has no setting but name. "
            f"Write it like {FUSION_METHOD}:network+qupath-like:blur=0.1."
        )
    return FusionSegmenter([load_segmenter(member, worker_count) for member in method.members], worker_count)


def _load_external(method: MethodSpec, worker_count: int) -> Segmenter:
    _check_option_names(method, ["python", "model", "timeout"])
    timeout_text = method.options.get("timeout")
    timeout_s = None if timeout_text is None else _parse_number(timeout_text)
    if timeout_s == 0:
        raise UsageError(
            f"{method.name}: timeout={timeout_text} is not valid. Pass a number of seconds above 0."
        )
    process = ExternalProcess(method.name, method.options.get("python"), method.model_path, timeout_s)
    return ExternalSegmenter(process, process.identity)


def _load_plugin(method: MethodSpec, worker_count: int) -> Segmenter:
    plugins = {plugin.name.lower(): plugin for plugin in entry_points(group=PLUGIN_ENTRY_POINT_GROUP)}
    if method.name not in plugins:
        known_names = ", ".join([*METHOD_LOADERS, *plugins])
        raise UsageError(f"There is no method '{method.name}'. Choose from {known_names}.")
    plugin = plugins[method.name]
    try:
        segment_function = plugin.load()(**method.options)
    except Exception as error:
        raise UsageError(
            f"{method.name} could not start ({format_error(error)}). Check its settings."
        ) from error
    identity = {"method": method.name, "version": plugin.dist.version if plugin.dist else ""}
    identity |= {f"setting {key}": value for key, value in method.options.items()}
    if method.model_path and method.model_path.exists():
        identity["model"] = compute_model_digest(method.model_path)
    return ExternalSegmenter(segment_function, identity)


def _check_option_names(method: MethodSpec, valid_names: Collection[str]) -> None:
    for name in method.options:
        if name not in valid_names:
            raise UsageError(
                f"{method.name} has no setting '{name}'. It has {', '.join(valid_names)} and name."
            )


def _parse_number(text: str) -> float:
    """Parse `text` as an unsigned decimal number. Return 0, which every setting rejects, on failure."""
    return float(text) if _NUMBER_PATTERN.fullmatch(text) else 0


METHOD_LOADERS: dict[str, Callable[[MethodSpec, int], Segmenter]] = {
    **dict.fromkeys(NETWORK_PRESETS, _load_network),
    **dict.fromkeys(CLASSICAL_ALGORITHMS, _load_classical),
    FUSION_METHOD: _load_fusion,
    **dict.fromkeys(EXTERNAL_METHODS, _load_external),
}
"""The loader of each built-in method, by name. Register a new segmenter in this dict."""
