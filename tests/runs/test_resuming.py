"""Reuse of labels when `segment` is repeated on an existing run."""

import pytest
import tifffile
from helpers import save_tiff

import nuclens
from nuclens.pipeline.label_sources import SegmenterLabelSource


@pytest.fixture
def segmented_ids(monkeypatch):
    """Return a list that records the ID of every image that is segmented."""
    image_ids = []
    write_labels = SegmenterLabelSource.write_labels

    def record_image_id(self, image, *arguments):
        image_ids.append(image.info.id)
        return write_labels(self, image, *arguments)

    monkeypatch.setattr(SegmenterLabelSource, "write_labels", record_image_id)
    return image_ids


def test_only_invalidated_images_are_segmented_again(image_directory, tmp_path, segmented_ids, tissue):
    def segment_and_list_ids(**options):
        segmented_ids.clear()
        return nuclens.segment(image_directory, tmp_path / "run", **options).read_nuclei(), sorted(
            segmented_ids
        )

    first_nuclei, _ = segment_and_list_ids()
    repeated_nuclei, recomputed_ids = segment_and_list_ids()
    assert recomputed_ids == []
    assert repeated_nuclei.equals(first_nuclei)
    nuclei_without_markers, recomputed_ids = segment_and_list_ids(markers=False)
    assert recomputed_ids == []
    assert "mean_CD3" not in nuclei_without_markers
    save_tiff(image_directory / "sub" / "b.tif", tissue.image[100:])
    assert segment_and_list_ids()[1] == ["sub/b"]
    (tmp_path / "run" / "labels" / "a.ome.tif").write_bytes(b"")
    assert segment_and_list_ids()[1] == ["a"]
    assert segment_and_list_ids(diameter_px=30)[1] == ["a", "sub/b"]
    assert segment_and_list_ids(config=tmp_path / "run" / "run.json")[1] == []


def test_interrupted_run_has_no_stale_outputs_and_resumes(image_directory, tmp_path, segmented_ids):
    def raise_interrupt(progress):
        if progress.image == "sub/b":
            raise KeyboardInterrupt

    nuclens.segment(image_directory, tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        nuclens.segment(
            image_directory, tmp_path / "run", diameter_px=25, workers=1, on_progress=raise_interrupt
        )
    assert not (tmp_path / "run" / "nuclei.csv").exists()
    assert not (tmp_path / "run" / "labels" / "sub" / "b.ome.tif").exists()
    segmented_ids.clear()
    nuclens.segment(image_directory, tmp_path / "run", diameter_px=25)
    assert segmented_ids == ["sub/b"]


def test_labels_of_omitted_images_are_archived_and_restored(image_directory, tmp_path, segmented_ids):
    nuclens.segment(image_directory, tmp_path / "run")
    nuclens.segment(image_directory / "a.ome.tif", tmp_path / "run")
    assert not (tmp_path / "run" / "labels" / "sub" / "b.ome.tif").exists()
    assert len(list((tmp_path / "run" / "earlier" / "sub").glob("b.*.ome.tif"))) == 1
    segmented_ids.clear()
    assert len(nuclens.segment(image_directory, tmp_path / "run").images) == 2
    assert segmented_ids == []


def test_edited_labels_are_archived(image_directory, tmp_path):
    label_path = nuclens.segment(image_directory, tmp_path / "run").folder.labels("a")
    content = save_tiff(label_path, tifffile.imread(label_path) // 2).read_bytes()
    for diameter_px in (25, 30):
        nuclens.segment(image_directory, tmp_path / "run", diameter_px=diameter_px)
    assert content in [path.read_bytes() for path in (tmp_path / "run" / "earlier").glob("a.*")]
