"""Input discovery, output directories and progress of `nuclens.segment`."""

import pytest
from helpers import save_tiff

import nuclens


def test_long_file_name_is_truncated_to_200_characters(tmp_path, tissue):
    save_tiff(tmp_path / "in" / f"{'x' * 250}.tif", tissue.image)
    assert [image.id for image in nuclens.segment(tmp_path / "in", tmp_path / "run").images] == ["x" * 200]


@pytest.mark.parametrize("output_name", [".", "run"])
def test_run_inside_input_directory_is_excluded_from_discovery(image_directory, output_name):
    for _ in range(2):
        assert [
            image.id for image in nuclens.segment(image_directory, image_directory / output_name).images
        ] == ["a", "sub/b"]


def test_segment_rejects_foreign_directory_and_newer_format(image_directory, tmp_path):
    (tmp_path / "mine" / "labels").mkdir(parents=True)
    with pytest.raises(nuclens.UsageError, match="already contains 'labels'"):
        nuclens.segment(image_directory, tmp_path / "mine")
    (tmp_path / "mine" / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(nuclens.UsageError, match="newer nuclens"):
        nuclens.segment(image_directory, tmp_path / "mine")


def test_progress_increases_monotonically_to_total(image_directory, tmp_path):
    progress_events = []
    nuclens.segment(image_directory, tmp_path / "run", tile_px=64, on_progress=progress_events.append)
    completed_counts = [progress.done for progress in progress_events]
    assert completed_counts == sorted(completed_counts)
    assert len(set(completed_counts)) > 10
    assert completed_counts[-1] == progress_events[-1].total == 2
