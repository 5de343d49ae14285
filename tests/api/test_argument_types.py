"""Type validation of the arguments of public functions."""

import pytest

import nuclens


@pytest.mark.parametrize("options", [{"top": 2.5}, {"top": "2"}, {"weighted": "no"}, {"wanted": 1.5}])
def test_rank_rejects_argument_of_wrong_type(options):
    with pytest.raises(nuclens.UsageError, match="must be"):
        nuclens.rank("run", **options)
