"""Commands preserve files that a user created or edited, and previous results."""

import errno
import os

import pytest
from helpers import append_newline, read_file_tree

import nuclens
from nuclens.io.outputs import OutputDirectory


@pytest.mark.parametrize(
    ("command", "output_path"),
    [
        ("rank run", "run/nuclei.csv"),
        ("rank run", "run/report.html"),
        ("rank run", "run/run.json"),
        ("segment images --samples samples.csv -o run", "run/counts.csv"),
        ("export run --to geojson -o out", "out/P0.geojson"),
        ("export run --to rois -o out", "out/P0.zip"),
        ("export run --to h5ad -o out", "out/nuclei.h5ad"),
        ("export run --to ome-zarr -o out", "out/P0.ome.zarr/labels/nuclei/0/0/0"),
        ("agree run run -o out", "out/summary.csv"),
        ("benchmark --truth truth --pred ours=run -o out", "out/figures/means.svg"),
    ],
)
def test_edited_output_is_archived_and_unedited_output_is_not(cli, fish_run, tmp_path, command, output_path):
    archive_directory = tmp_path / output_path.split("/")[0] / "earlier"
    for _ in range(2):
        assert cli(*command.split())[::2] == (0, [])
    assert not archive_directory.exists()
    edited_content = append_newline(tmp_path / output_path)
    exit_status, _, error_lines = cli(*command.split())
    assert (exit_status, len(error_lines)) == (0, 1)
    assert "earlier" in error_lines[0]
    assert edited_content in read_file_tree(archive_directory).values()
    assert (tmp_path / output_path).read_bytes() != edited_content


def test_edit_with_unchanged_size_and_mtime_is_archived(fish_run, tmp_path):
    path = tmp_path / "run/nuclei.csv"
    file_stat = path.stat()
    edited_content = path.read_bytes().replace(b"tumour", b"TUMOUR", 1)
    path.write_bytes(edited_content)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    nuclens.rank("run")
    assert list(read_file_tree(tmp_path / "run/earlier").values()) == [edited_content]


def test_edited_archive_file_is_not_overwritten(tmp_path):
    output_directory = OutputDirectory(tmp_path)
    (tmp_path / "a.csv").write_text("first")
    output_directory.archive_file("a.csv", copy=True).write_text("second")
    output_directory.archive_file("a.csv")
    assert sorted(read_file_tree(tmp_path).values()) == [b"first", b"second"]


def test_fit_ranker_archives_previous_ranker_and_user_report(fish_run, tmp_path):
    nuclens.segment("images", "run", method="fiji-like")
    (tmp_path / "ranker-report.html").write_text("my notes")
    nuclens.fit_ranker("run", "ranker.json", truth="truth", features=["shape"])
    first_ranker = (tmp_path / "ranker.json").read_bytes()
    nuclens.fit_ranker("run", "ranker.json", truth="truth", features=["network"])
    assert {first_ranker, b"my notes"} <= set(read_file_tree(tmp_path / "earlier").values())


def test_repeated_sampling_archives_edited_region(fish_run, tmp_path):
    nuclens.sample("images/P0.ome.tif", "cuts", count=1, size_px=128)
    edited_content = append_newline(next((tmp_path / "cuts/regions").iterdir()))
    for name in ("P0.csv", "P0.jpg"):
        (tmp_path / "cuts" / name).unlink()
    nuclens.sample("images/P0.ome.tif", "cuts", count=1, size_px=128)
    assert edited_content in read_file_tree(tmp_path / "cuts/earlier").values()


@pytest.mark.parametrize("command", ["rank run --top 2", "fish run --probe G=G"])
def test_full_disk_preserves_previous_outputs(cli, fish_run, tmp_path, monkeypatch, command):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    original_contents = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}
    monkeypatch.setattr("nuclens.reporting.run_report.render_template", raise_disk_full)
    exit_status, _, (error_line,) = cli(*command.split())
    assert exit_status == 1
    assert "Free some disk space" in error_line
    assert {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")} == original_contents


def test_locked_output_file_rolls_back_other_outputs(cli, fish_run, tmp_path, monkeypatch):
    def rename_unless_open(source, target):
        if source.name == "selected.csv":
            raise PermissionError(errno.EACCES, "The file is in use", str(source))
        return original_rename(source, target)

    append_newline(tmp_path / "run/nuclei.csv")
    original_contents = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}
    original_rename = type(tmp_path).rename
    monkeypatch.setattr(type(tmp_path), "rename", rename_unless_open)
    exit_status, _, (error_line,) = cli("rank", "run", "--top", 2)
    assert exit_status == 1
    assert "selected.csv" in error_line
    assert {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")} == original_contents


def test_interrupted_segmentation_archives_previous_tables(fish_run, tmp_path):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    original_csv = (tmp_path / "run/nuclei.csv").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        nuclens.segment("images", "run", diameter_px=30, on_progress=raise_interrupt)
    assert original_csv in read_file_tree(tmp_path / "run/earlier").values()


@pytest.mark.parametrize("relative_path", ["stages/regions.json", "run.json"])
def test_corrupt_json_file_prints_one_error_and_preserves_outputs(cli, fish_run, tmp_path, relative_path):
    path = tmp_path / "run" / relative_path
    path.write_bytes(path.read_bytes()[:20])
    original_csv = (tmp_path / "run/nuclei.csv").read_bytes()
    exit_status, _, (error_line,) = cli("rank", "run")
    assert exit_status in (1, 2)
    assert path.name in error_line
    assert (tmp_path / "run/nuclei.csv").read_bytes() == original_csv
