"""Tests that reading a run neither acquires its lock nor writes to its directory."""

import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import nuclens
from nuclens.runs.grade_store import add_grade

RELEASED_FIXTURES = Path(__file__).parents[1] / "compatibility" / "fixtures"


def read_modification_times(directory):
    """Return the mtime in ns of every path in `directory`. Directory mtimes also detect temporary files."""
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def test_readers_change_nothing_while_another_command_holds_the_lock(study):
    run = nuclens.open_run(study / "run")
    add_grade(run.folder.grades, "first", "glands", 1, "good")
    expected_nuclei = nuclens.open_run(study / "run").read_nuclei()
    with FileLock(run.folder.lock):
        original_mtimes = read_modification_times(study / "run")
        assert nuclens.open_run(study / "run").read_nuclei().equals(expected_nuclei)
        assert len(nuclens.export(study / "run", "geojson", study / "export")) == 3
        assert nuclens.agree(study / "run", study / "run").summary["mean_absolute_error"].max() < 1e-6
        assert read_modification_times(study / "run") == original_mtimes
        with pytest.raises(nuclens.UsageError, match="in use"):
            nuclens.rank(study / "run")


def test_missing_table_is_recomputed_in_memory(study):
    expected_nuclei = nuclens.open_run(study / "run").read_nuclei()
    shutil.rmtree(study / "run/stages/quality")
    original_mtimes = read_modification_times(study / "run")
    assert nuclens.open_run(study / "run").read_nuclei().equals(expected_nuclei)
    assert read_modification_times(study / "run") == original_mtimes


def test_readers_see_the_previous_ranker_until_the_new_one_is_committed(study):
    nuclens.fit_ranker(study / "run", study / "ranker.json", truth=study / "truth")
    run = nuclens.open_run(study / "run")
    previous_quality = run.read_nuclei()["quality"]
    observed_qualities = []

    def read_quality(_):
        observed_qualities.append(nuclens.open_run(study / "run").read_nuclei()["quality"])

    current_nuclei = nuclens.rank(
        run, ranker=study / "ranker.json", on_progress=read_quality
    ).run.read_nuclei()
    assert [quality.equals(previous_quality) for quality in observed_qualities] == [True] * 3
    assert not current_nuclei["quality"].equals(previous_quality)
    # `rank` deletes the superseded quality tables, so the stale `run` object reads the new tables.
    assert len(list((study / "run/stages/quality").iterdir())) == 3
    assert run.read_nuclei().equals(current_nuclei)


def test_version_1_table_of_an_interrupted_command_is_not_trusted(tmp_path):
    for name in ("intact", "interrupted"):
        shutil.copytree(RELEASED_FIXTURES / "classical", tmp_path / name)
    first_table_path, second_table_path = sorted((tmp_path / "interrupted/stages/quality").glob("*.parquet"))
    shutil.copy(second_table_path, first_table_path)
    expected_quality = nuclens.open_run(tmp_path / "intact").read_nuclei()["quality"]
    actual_quality = nuclens.open_run(tmp_path / "interrupted").read_nuclei()["quality"]
    assert list(actual_quality) == pytest.approx(list(expected_quality))
