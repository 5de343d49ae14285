"""Tests of the serialized keys and the schema validation of run.json."""

import json

import pytest
from helpers import save_tiff

import nuclens
from nuclens.gene_position.settings import ComparisonSettings, Probe, SpotDetectionSettings
from nuclens.runs.manifest import RunManifest, WarningSource


@pytest.fixture(scope="module")
def run(tmp_path_factory, tissue):
    directory = tmp_path_factory.mktemp("manifest")
    return nuclens.segment(save_tiff(directory / "a.tif", tissue.image), directory / "run")


def test_stored_keys_do_not_depend_on_field_names(run):
    probes = (Probe("A", "1", SpotDetectionSettings()),)
    manifest_dict = run.with_manifest(probes=probes, comparison=ComparisonSettings(reference="normal")).record
    assert set(manifest_dict) == {
        *["format_version", "nuclens_version", "segmenter", "settings", "sample_columns", "samples"],
        *["ranker", "selection", "wanted", "probes", "ratios", "question", "warnings", "inputs", "skipped"],
    }
    assert set(manifest_dict["settings"]) == {
        *[
            "channel",
            "axes",
            "pixel_size_um",
            "pair",
            "channel_names",
            "channel_notes",
            "method",
            "masks",
            "manual",
        ],
        *["diameter_px", "tile_px", "markers", "model", "ranker", "samples", "regions", "include", "exclude"],
        *["expand_um", "positive", "check_content"],
    }
    assert set(manifest_dict["inputs"][0]) == {
        *["id", "files", "variant", "stamps", "timed_stamp", "stages", "status", "shape", "planes"],
        *["channel_names", "names_source", "axes", "nuclear_channel", "pixel_size_um", "pairing", "scene"],
        *[
            "nuclei",
            "diameter_px",
            "columns",
            "nuclear_checksum",
            "linked_files",
            "location",
            "file_channels",
            "spot_error",
            "corrections",
        ],
    }
    assert manifest_dict["selection"] == {"top": None, "min_quality": None, "weighted": False, "where": None}
    assert manifest_dict["question"] == {"reference": "normal", "measure": "cedt", "fewest_nuclei": 50}
    detection_settings = {
        "threshold": 5.0,
        "faintest": 0.25,
        "sigma_px": None,
        "spot_intensity": None,
        "offset_px": [0.0, 0.0, 0.0],
    }
    assert manifest_dict["probes"] == [
        {"name": "A", "channel": "1", "search": detection_settings, "spots": None}
    ]


def test_record_equals_the_file_and_round_trips(run):
    assert run.record == json.loads(run.folder.manifest.read_bytes())
    assert RunManifest.model_validate(run.record) == run.manifest


@pytest.mark.parametrize(
    ("overrides", "expected_cause"),
    [
        ({"wanted": "many"}, "wanted"),
        ({"inputs": [{"id": "a", "status": "done"}]}, "inputs.0.done.files"),
        ({"settings": {"unknown_option": 1}}, "settings.unknown_option"),
        ({"format_version": 99}, "newer nuclens"),
    ],
)
def test_invalid_manifest_is_refused_with_its_key(run, tmp_path, overrides, expected_cause):
    (tmp_path / "run.json").write_text(json.dumps(run.record | overrides))
    with pytest.raises(nuclens.UsageError, match=expected_cause):
        nuclens.open_run(tmp_path)


def test_with_warnings_replaces_only_the_warnings_of_its_source(run):
    run = run.with_warnings(WarningSource.SEGMENT, ["a"]).with_warnings(WarningSource.FISH, ["b"])
    assert run.with_warnings(WarningSource.FISH, ["c", "c"]).record["warnings"] == [
        {"command": "segment", "message": "a"},
        {"command": "fish", "message": "c"},
    ]
