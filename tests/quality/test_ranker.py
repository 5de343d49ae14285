"""Tests of the ranker's file format and of the qualities that the default ranker predicts."""

import hashlib
import json
import pickle

import numpy as np
import pytest
from helpers import draw_discs
from scipy import ndimage

import nuclens
from nuclens.evaluation.matching import find_best_ious, find_overlaps
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.quality.metrics import measure_calibration_error, measure_roc_auc
from nuclens.quality.ranker import RANKERS_DIRECTORY, Ranker, Term, load_builtin_ranker
from nuclens.segmentation.network.runtime import load_network


def encode_default_ranker(**overrides):
    return json.dumps(json.loads((RANKERS_DIRECTORY / "default.json").read_bytes()) | overrides).encode()


def create_term_dict(**overrides):
    return {"feature": "solidity", "low": 0, "high": 1, "weight": 1} | overrides


@pytest.mark.parametrize("ranker_name", ["default", "blind"])
def test_builtin_ranker_serializes_to_pinned_keys_and_file_content(ranker_name):
    ranker_dict = load_builtin_ranker(ranker_name).to_dict()
    assert list(ranker_dict) == [
        "kind",
        "format_version",
        "features",
        "intercept",
        "terms",
        "about",
        "network",
    ]
    assert {tuple(term) for term in ranker_dict["terms"]} == {("feature", "low", "high", "weight")}
    assert json.dumps(ranker_dict) == json.dumps(
        json.loads((RANKERS_DIRECTORY / f"{ranker_name}.json").read_bytes())
    )


def test_digest_hashes_pinned_serialization():
    ranker = Ranker(0.5, (Term("solidity", 0.0, 1.0, 2.0),), "text", "abc")
    expected_json = (
        b'{"kind": "nuclens ranker", "format_version": 1, "features": ["solidity"], "intercept": 0.5, '
        b'"terms": [{"feature": "solidity", "low": 0.0, "high": 1.0, "weight": 2.0}], '
        b'"about": "text", "network": "abc"}'
    )
    assert ranker.digest == hashlib.sha256(expected_json).hexdigest()[:16]


def test_from_dict_inverts_to_dict():
    ranker = load_builtin_ranker()
    assert Ranker.from_dict(ranker.to_dict(), "ranker.json") == ranker


def test_from_json_converts_integers_to_floats_and_ignores_unknown_keys():
    content = encode_default_ranker(intercept=1, terms=[create_term_dict()], comment="edited")
    float_content = encode_default_ranker(
        intercept=1.0, terms=[create_term_dict(low=0.0, high=1.0, weight=1.0)]
    )
    assert Ranker.from_json(content, "a").digest == Ranker.from_json(float_content, "b").digest


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"kind": "nuclens run"}, "kind: Input should be 'nuclens ranker'"),
        ({"intercept": "1"}, "intercept: Input should be a valid number"),
        ({"intercept": 1e12}, "intercept: Input should be less than"),
        ({"terms": []}, "terms: .* at least 1 item"),
        ({"terms": [{"feature": "solidity"}]}, "terms.0.low: Field required"),
        ({"terms": [create_term_dict(low=2)]}, "low 2.0 exceeds high 1.0"),
        ({"format_version": 2, "terms": None}, "newer nuclens"),
    ],
)
def test_from_json_names_file_and_cause_of_schema_violation(overrides, expected_message):
    with pytest.raises(nuclens.UsageError, match=f"^custom.json .*{expected_message}"):
        Ranker.from_json(encode_default_ranker(**overrides), "custom.json")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (pickle.dumps({"a": 1}), "is not a valid ranker"),
        (b"[]", "is not a valid ranker"),
        (encode_default_ranker(intercept=float("nan")), "finite number"),
        (encode_default_ranker(format_version=2), "newer nuclens"),
        (encode_default_ranker(terms=[create_term_dict(feature="unknown")]), "needs the feature 'unknown'"),
    ],
    ids=["pickle", "list", "nan", "newer_version", "unknown_feature"],
)
def test_rank_rejects_invalid_ranker_and_preserves_outputs(cli, study, content, expected_message):
    (study / "ranker.json").write_bytes(content)
    exit_status, _, error_lines = cli("rank", study / "run", "--ranker", study / "ranker.json")
    assert (exit_status, len(error_lines)) == (2, 1)
    assert expected_message in error_lines[0]
    assert (study / "run/nuclei.csv").exists()


def test_default_ranker_matches_builtin_network_digest():
    assert load_builtin_ranker().network_digest == load_network("outlines").digest


@pytest.mark.parametrize(("method", "min_roc_area"), [("network", 0.78), ("fiji-like", 0.88)])
def test_quality_is_calibrated_on_held_out_real_tissue(data, method, min_roc_area):
    _, image, true_labels = next(read_annotated_split(data / "nuclei/polyps/train"))
    segmentation = nuclens.segment(image[:700, :700], method=method)
    is_good = (find_best_ious(find_overlaps(true_labels[:700, :700], segmentation.labels)) >= 0.7).astype(
        float
    )
    quality = segmentation.nuclei["quality"].to_numpy()
    assert measure_roc_auc(quality, is_good) > min_roc_area
    assert measure_calibration_error(quality, is_good) < 0.08


@pytest.mark.parametrize("zoom", [1, 2.5])
def test_quality_is_unchanged_when_network_outlines_are_imported_as_masks(tissue, zoom):
    image = ndimage.zoom(tissue.image, zoom, order=1)
    segmentation = nuclens.segment(image)
    label_map = np.append(0, np.random.default_rng(0).permutation(segmentation.labels.max()) * 7 + 1000)
    imported_nuclei = nuclens.measure(image, label_map[segmentation.labels]).nuclei.set_index("label")
    assert np.allclose(
        imported_nuclei.loc[label_map[1:], "quality"], segmentation.nuclei["quality"], atol=1e-6
    )


def test_quality_is_invariant_to_tile_size_and_gain(tissue):
    def compute_sorted_quality(image, **options):
        return nuclens.segment(image, **options).nuclei.sort_values(["y_px", "x_px"])["quality"].to_numpy()

    expected = compute_sorted_quality(tissue.image)
    assert np.allclose(compute_sorted_quality(tissue.image, tile_px=64), expected, atol=0.02)
    assert np.allclose(compute_sorted_quality(tissue.image * 0.01 + 5), expected, atol=0.02)


def test_merged_split_and_spurious_objects_rank_below_correct_outlines():
    image, labels = draw_discs(
        (90, 220), [(25, 25), (25, 70), (25, 115), (25, 134), (25, 180), (65, 180)], 20
    )
    labels[labels == 4] = 3
    labels[:, 70:][labels[:, 70:] == 2] = 20
    labels[60:78, 20:38] = 30
    quality = nuclens.measure(image, labels).nuclei.set_index("label")["quality"]
    assert quality[[1, 5, 6]].min() > 0.8
    assert quality[[2, 20, 3, 30]].max() < 0.3


@pytest.mark.parametrize("is_nan_image", [False, True])
def test_single_pixel_hollow_and_disconnected_objects_get_valid_quality(tmp_path, study, is_nan_image):
    image, labels = draw_discs((60, 60), [(20, 20)], 20)
    labels[15:25, 15:25] = 0
    labels[50, 50] = 2
    labels[[0, 59], 0] = 3
    labels[45, 10:40] = 4
    if is_nan_image:
        image = np.full(image.shape, np.nan)
    ranker_path = tmp_path / "all.json"
    feature_groups = ["network", "shape", "texture", "surroundings", "layout"]
    nuclens.fit_ranker(study / "run", ranker_path, truth=study / "truth", features=feature_groups)
    for ranker in (None, ranker_path):
        quality = nuclens.measure(image, labels, ranker=ranker).nuclei["quality"]
        assert len(quality) == 4
        assert quality.between(0, 1).all()
    assert nuclens.segment(np.zeros((40, 40)), ranker=ranker_path).nuclei.empty
