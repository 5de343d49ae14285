"""Introspection of the public API, which `help`, IDEs and notebooks rely on."""

import inspect

import pytest

import nuclens


@pytest.mark.parametrize("name", nuclens.__all__)
def test_annotations_of_public_name_can_be_evaluated(name):
    value = getattr(nuclens, name)
    members = [value, *vars(value).values()] if inspect.isclass(value) else [value]
    for function in filter(inspect.isfunction, members):
        assert set(inspect.get_annotations(function)) <= {"return", *inspect.signature(function).parameters}
