"""Parsing of `--method`, and loading of built-in methods and plug-ins."""

import json
import sys
from contextlib import closing

import numpy as np
import pytest
from helpers import compute_f1, draw_discs
from mock_distributions import install_distribution

import nuclens
from nuclens.pipeline.segmenter_registry import MethodSpec, load_segmenter


def load_identity(method_text):
    with closing(load_segmenter(MethodSpec.from_text(method_text), 1)) as segmenter:
        return segmenter.identity


def test_settings_are_passed_to_classical_method():
    image, _ = draw_discs((100, 100), [(50, 50)], 20)
    assert nuclens.segment(image, method="Fiji-like:threshold=otsu, blur=0.1").labels.max() == 1
    assert nuclens.segment(image, method="fiji-like:smallest=2").labels.max() == 0


@pytest.mark.parametrize(
    ("method_text", "expected_message"),
    [
        ("magic", "Choose from network, accurate, fiji-like"),
        ("fiji-like:blur", "key=value"),
        ("fiji-like:blur=-1", "a number above 0"),
        ("fiji-like:threshold=best", "otsu or isodata or li"),
        ("network:python=x", "no setting 'python'"),
        ("stardist:timeout=0", "seconds above 0"),
        ("stardist:timeout=nan", "seconds above 0"),
        ("fuse:network:name=a+fiji-like:name=b", "takes one name"),
        ("stardist:python=/no/such/python", "is not an executable"),
        ("cellpose:model=/no/such/model", "does not exist"),
        ("mesmer", "is not installed.*pip install deepcell.*mesmer:python="),
    ],
)
def test_invalid_method_raises_usage_error(method_text, expected_message):
    with pytest.raises(nuclens.UsageError, match=expected_message):
        load_identity(method_text)


def test_plugin_segments_image_and_reports_errors(tmp_path, monkeypatch):
    module_source = (
        "from scipy import ndimage\n"
        "def create_function(level='700'):\n"
        "    return lambda image, *_: ndimage.label(image > float(level))[0].astype(int) << 34\n"
    )
    install_distribution(
        tmp_path, "cutoff", module_source, "[nuclens.methods]\ncutoff = cutoff:create_function\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    image, true_labels = draw_discs((700, 700), [(50, 50), (600, 600)], 20)
    assert compute_f1(true_labels, nuclens.segment(image, method="cutoff").labels) == 1
    # With level=0, the plug-in would label any background tile that was passed to it.
    assert not nuclens.segment(image, method="cutoff:level=0", tile_px=100).labels[:200, 500:].any()
    with pytest.raises(nuclens.UsageError, match="could not start"):
        nuclens.segment(image, method="cutoff:depth=1")
    with pytest.raises(nuclens.InputError, match="cutoff failed"):
        nuclens.segment(image, method="cutoff:level=high")


def test_plugin_identity_depends_on_settings_and_model_file(tmp_path, monkeypatch):
    module_source = "def create_function(**_):\n    return None\n"
    install_distribution(
        tmp_path, "weighted", module_source, "[nuclens.methods]\nweighted = weighted:create_function\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    identities = set()
    for version, weights in [(1, "a"), (2, "a"), (2, "b")]:
        (tmp_path / "weights").write_text(weights)
        identities.add(str(load_identity(f"weighted:version={version},model={tmp_path / 'weights'}")))
    assert len(identities) == 3


def test_fusion_identity_includes_feature_network():
    assert load_identity("fuse:fiji-like+qupath-like")["outlines"] == load_identity("network")["outlines"]


@pytest.mark.parametrize(
    ("named_text", "unnamed_text"),
    [
        ("fuse:name=x", "fuse"),
        ("fuse:network+fiji-like:name=x", "fuse:network+fiji-like"),
        ("fuse:network:name=x+fiji-like", "fuse:network+fiji-like"),
        ("fuse:network+fiji-like:blur=0.1,name=x", "fuse:network+fiji-like:blur=0.1"),
        ("fuse:network+fiji-like:blur=0.1:name=x", "fuse:network+fiji-like:blur=0.1"),
        ("fuse:network+fiji-like:name=x,blur=0.1", "fuse:network+fiji-like:blur=0.1"),
    ],
)
def test_name_labels_fusion_without_changing_identity(named_text, unnamed_text):
    assert MethodSpec.from_text(named_text).label == "x"
    assert MethodSpec.from_text(unnamed_text).label == "fuse"
    assert load_identity(named_text) == load_identity(unnamed_text)


def test_config_file_cannot_name_interpreter(tmp_path):
    config_path = tmp_path / "run.json"
    config_path.write_text(
        json.dumps({"format_version": 1, "settings": {"method": f"stardist:python={sys.executable}"}})
    )
    with pytest.raises(nuclens.UsageError, match="names a program to run"):
        nuclens.segment(np.zeros((9, 9)), config=config_path)
