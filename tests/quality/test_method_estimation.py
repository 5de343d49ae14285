"""Tests of ranking segmentation methods without ground truth."""

import pandas as pd
import pytest

import nuclens
from nuclens.quality.method_estimation import cross_score_methods, estimate_field_scores, rank_methods


def test_benchmark_without_ground_truth_recovers_true_ranking(cli, study):
    methods = ["fiji-like:correction=2.5,name=high_threshold", "network", "multistage"]
    exit_status, stdout, _ = cli(
        "benchmark", "--images", study / "images", "--method", *methods, "-o", study / "out"
    )
    assert exit_status == 0
    assert "estimates" in stdout
    assert "estimates" in (study / "out/report.html").read_text("utf-8")
    true_summary = nuclens.benchmark(study / "truth", images=study / "images", methods=methods).summary
    expected_order = true_summary.query("stratum == 'all'").sort_values("f1", ascending=False)["method"]
    assert pd.read_csv(study / "out/summary.csv")["method"].tolist() == expected_order.tolist()


def test_agreement_inflates_neither_best_score_nor_its_margin(tissue):
    network_labels = nuclens.segment(tissue.image, method="network").labels
    classical_labels = nuclens.segment(tissue.image, method="fiji-like").labels

    def estimate_ranking(**labels_by_method):
        cross_scores = cross_score_methods(labels_by_method, tissue.image, 17).assign(image="a")
        return rank_methods(estimate_field_scores(cross_scores)).set_index("method")

    ranking = estimate_ranking(
        network=network_labels, classical=classical_labels, truth=tissue.labels, empty=network_labels * 0
    )
    assert ranking["estimated_f1"].iloc[0] == ranking["estimated_f1_alone"].max()
    assert ranking["estimated_f1"].iloc[1] == pytest.approx(
        ranking["estimated_f1_alone"].nlargest(2).iloc[1], abs=1e-3
    )
    assert ranking["estimated_f1"]["empty"] == 0

    ranking = estimate_ranking(network=network_labels, duplicate=network_labels, classical=classical_labels)
    expected_good_count = cross_score_methods({"a": network_labels}, tissue.image, 17)["good"].item()
    assert ranking["estimated_good"].iloc[:2].tolist() == pytest.approx([expected_good_count] * 2)
