"""The ranker, a logistic model of the probability that an outline is good, and its JSON file format."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, ValidationError, model_validator

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import count_rows
from nuclens.core.errors import UsageError, format_error
from nuclens.core.serialization import (
    StoredModel,
    check_format_version,
    declare_json_key,
    format_validation_error,
)
from nuclens.quality.features import FEATURE_GROUPS, list_features

FORMAT_VERSION = 1
RANKERS_DIRECTORY = Path(__file__).parent / "rankers"
_MAX_MAGNITUDE = 1e12

type _Number = Annotated[
    float, Field(strict=True, allow_inf_nan=False, gt=-_MAX_MAGNITUDE, lt=_MAX_MAGNITUDE)
]
type _Text = Annotated[str, BeforeValidator(str)]


class _RankerHeader(StoredModel):
    """The keys of a ranker file that are common to all format versions."""

    kind: Annotated[Literal["nuclens ranker"], declare_json_key("kind")]
    format_version: Annotated[int, declare_json_key("format_version")]


class _TermRecord(StoredModel):
    feature: Annotated[str, declare_json_key("feature")]
    low: Annotated[_Number, declare_json_key("low")]
    high: Annotated[_Number, declare_json_key("high")]
    weight: Annotated[_Number, declare_json_key("weight")]

    @model_validator(mode="after")
    def check_range(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low {self.low} exceeds high {self.high}")
        return self


class _RankerRecord(_RankerHeader):
    """The content of a ranker file. `Ranker.digest` depends on the keys and on their order."""

    feature_names: Annotated[list[str], declare_json_key("features")] = Field(default_factory=list)
    """The feature names, for information only. `Ranker.features` is derived from `terms`."""
    intercept: Annotated[_Number, declare_json_key("intercept")]
    terms: Annotated[tuple[_TermRecord, ...], Field(min_length=1), declare_json_key("terms")]
    description: Annotated[_Text, declare_json_key("about")]
    network_digest: Annotated[_Text, declare_json_key("network")]


@dataclass(frozen=True)
class Term:
    """A contribution to the log odds: `weight` per unit of `feature` between `low` and `high`."""

    feature: str
    low: float
    high: float
    weight: float = 0

    def clip_feature(self, features: ColumnTable | pd.DataFrame) -> Array:
        """Return this term's column of `features`, clipped to [`low`, `high`] and shifted to start at 0."""
        return np.asarray(np.asarray(features[self.feature], float).clip(self.low, self.high) - self.low)


@dataclass(frozen=True)
class Ranker:
    """A logistic model that maps the features of an outline to the probability that it is good.

    Attributes
    ----------
    intercept, terms
        The summands of the log odds.
    description
        A description of the data to which the ranker was fitted.
    network_digest
        The digest of the network that computed the network features for the fit, or "" if none were used.
    """

    intercept: float
    terms: tuple[Term, ...]
    description: str = ""
    network_digest: str = ""

    @property
    def features(self) -> list[str]:
        """The distinct feature names of `terms`, in order."""
        return list(dict.fromkeys(term.feature for term in self.terms))

    @cached_property
    def digest(self) -> str:
        """A hash of `to_dict`, which identifies the ranker in cache keys."""
        return hashlib.sha256(json.dumps(self.to_dict()).encode()).hexdigest()[:16]

    def predict_log_odds(self, features: ColumnTable | pd.DataFrame) -> Array:
        """Return the log odds that the outline is good, for each row of `features`."""
        intercepts = np.full(count_rows(features), self.intercept)
        return sum((term.weight * term.clip_feature(features) for term in self.terms), intercepts)

    def predict_quality(self, features: ColumnTable | pd.DataFrame) -> Array:
        """Return the probability that the outline is good, for each row of `features`."""
        return np.asarray(0.5 + 0.5 * np.tanh(self.predict_log_odds(features) / 2))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable content of this ranker's file."""
        return _RankerRecord.model_construct(
            kind="nuclens ranker",
            format_version=FORMAT_VERSION,
            feature_names=self.features,
            intercept=self.intercept,
            terms=tuple(
                _TermRecord.model_construct(
                    feature=term.feature, low=term.low, high=term.high, weight=term.weight
                )
                for term in self.terms
            ),
            description=self.description,
            network_digest=self.network_digest,
        ).model_dump()

    @classmethod
    def from_dict(cls, values: object, name: str) -> Self:
        """Validate the parsed content of a ranker file, and return the ranker.

        Parameters
        ----------
        values
            A result of `to_dict`, or the equivalent parsed JSON.
        name
            The name of the source, for error messages.

        Raises
        ------
        UsageError
            If `values` violates the schema, has a newer format version, or uses an unknown feature.
        """
        if not isinstance(values, dict):
            raise _create_format_error(name, "it is not a JSON object")
        try:
            # The version is checked first, because a newer file may violate this version's schema.
            check_format_version(name, _RankerHeader.model_validate(values).format_version, FORMAT_VERSION)
            ranker_record = _RankerRecord.model_validate(values, by_name=False)
        except ValidationError as error:
            raise _create_format_error(name, format_validation_error(error)) from error
        supported_features = list_features(FEATURE_GROUPS)
        for term in ranker_record.terms:
            if term.feature not in supported_features:
                raise UsageError(
                    f"{name} needs the feature '{term.feature}', which nuclens cannot measure. "
                    "Fit the ranker again with `nuclens rank --fit`."
                )
        terms = tuple(Term(term.feature, term.low, term.high, term.weight) for term in ranker_record.terms)
        return cls(ranker_record.intercept, terms, ranker_record.description, ranker_record.network_digest)

    @classmethod
    def from_json(cls, content: bytes, name: str) -> Self:
        """Parse `content` and pass it to `from_dict`. Invalid JSON also raises `UsageError`."""
        try:
            values = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise _create_format_error(name, format_error(error)) from error
        return cls.from_dict(values, name)


@cache
def load_builtin_ranker(name: Literal["default", "blind"] = "default") -> Ranker:
    """Return a ranker that ships with nuclens.

    The "default" ranker predicts an IoU of at least 0.7 with the true outline. The "blind" ranker uses no
    network features, and predicts an IoU of at least 0.5.
    """
    return Ranker.from_json((RANKERS_DIRECTORY / f"{name}.json").read_bytes(), name)


def _create_format_error(source_name: str, cause: str) -> UsageError:
    return UsageError(
        f"{source_name} is not a valid ranker ({cause}). Pass a file written by `nuclens rank --fit`."
    )
