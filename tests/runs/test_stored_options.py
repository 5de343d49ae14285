"""Tests of the options stored in run.json, and of the warning when a command discards a stored option."""

import json

import numpy as np
import pandas as pd
import pytest

import nuclens


def test_segment_reports_dropped_options_and_archives_them_for_config(cli, fish_run, tmp_path):
    square = {"type": "Polygon", "coordinates": [[[0, 0], [150, 0], [150, 300], [0, 300], [0, 0]]]}
    region = {"type": "Feature", "geometry": square, "properties": {"name": "Fold"}}
    (tmp_path / "regions").mkdir()
    (tmp_path / "regions/P0.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": [region]})
    )
    options = "--regions regions --exclude Fold --expand 2 --positive G=100 --samples samples.csv"
    assert cli("segment", "images", "-o", "run", *options.split())[::2] == (0, [])
    expected_csv = (tmp_path / "run/nuclei.csv").read_bytes()
    _, _, (warning_line,) = cli("segment", "images", "-o", "run", "--samples", "samples.csv")
    for option in ("--regions", "--exclude Fold", "--expand 2", "--positive G=100"):
        assert option in warning_line
    assert "--samples" not in warning_line
    assert cli("segment", "images", "-o", "run", "--config", warning_line.split()[-1].rstrip("."))[0] == 0
    assert (tmp_path / "run/nuclei.csv").read_bytes() == expected_csv


@pytest.mark.parametrize(
    ("commands", "dropped_option"),
    [
        (["rank run --top 5 --where area_px>600", "rank run --min-quality 0.3"], "--where 'area_px>600'"),
        (["rank run --weighted", "rank run"], "--weighted"),
        (["fish run --probe G=G --threshold 7 --offset G=1,0", "fish run --probe G=G"], "--threshold 7"),
        (["fish run --probe G=G", "fish run --probe H=G"], "--probe G=G"),
        (["fish run --probe G=G", "compare run --reference normal", "rank run"], "--reference normal"),
        (["rank run --where group=normal", "segment images -o run"], "--where 'group=normal'"),
    ],
)
def test_command_reports_dropped_option(cli, fish_run, commands, dropped_option):
    command_results = [cli(*command.split()) for command in commands]
    assert [exit_status for exit_status, _, _ in command_results] == [0] * len(commands)
    assert dropped_option in "".join(command_results[-1][2])


def test_selection_persists_across_fish_compare_and_segment(fish_run):
    expected_selection = nuclens.rank("run", where="area_px > 600", wanted=7).selected
    assert 0 < len(expected_selection) < (fish_run.read_nuclei()["quality"] >= 0.5).sum() / 2
    nuclens.fish("run", {"G": "G"})
    nuclens.compare("run", "normal")
    assert len(pd.read_csv("run/selected.csv")) == len(expected_selection)
    assert nuclens.segment("images", "run", samples="samples.csv").record["wanted"] == 7
    assert len(pd.read_csv("run/selected.csv")) == len(expected_selection)
    nuclens.compare("run", "normal", top=3)
    assert len(pd.read_csv("run/selected.csv")) == 6
    assert nuclens.rank("run").wanted == 7


def test_numpy_scalars_are_stored_as_numbers(fish_run):
    nuclens.rank("run", top=np.int64(2), wanted=np.int32(5))
    nuclens.fish("run", {"G": np.int64(1)}, spot_sigma_px=np.float32(1.5))
    manifest = nuclens.open_run("run").record
    assert (manifest["selection"]["top"], manifest["wanted"]) == (2, 5)
    assert manifest["probes"][0]["search"]["sigma_px"] == 1.5
    assert len(pd.read_csv("run/selected.csv")) == 4
