"""Test the HTTP API of the review page, and the use of the grades that it stores."""

import sqlite3
from contextlib import closing

import httpx
import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import save_tiff

import nuclens
from nuclens.core.errors import InputError
from nuclens.review_server.routes import SECRET_HEADER
from nuclens.runs.grade_store import add_grade, read_grades


def grade_nuclei(study, reviewer, choose_grade, max_count=None):
    """Grade up to `max_count` nuclei of the image "tumour" with `choose_grade(row)`; return their rows."""
    run = nuclens.open_run(study / "run")
    nuclei = pd.DataFrame(run.read_image_nuclei(run.images[-1]))[:max_count]
    for row in nuclei.itertuples():
        add_grade(study / "run/grades.sqlite", reviewer, "tumour", row.outline_hash, choose_grade(row))
    return nuclei


def post_request(server, endpoint, body=None, **headers):
    base_url, _, secret = server.url.partition("#")
    return httpx.post(
        f"{base_url}api/{endpoint}", json=body, headers={SECRET_HEADER: secret, **headers}, trust_env=False
    )


def fetch_queue(server, order):
    return post_request(server, "queue", {"reviewer": "a", "order": order}).json()["nuclei"]


def test_api_rejects_unauthorized_and_invalid_requests(study):
    with nuclens.review(study / "run") as server:
        assert server.url.startswith("http://127.0.0.1:")
        body = {**fetch_queue(server, "random")[0], "reviewer": "a", "grade": "good"}
        for headers in [
            {SECRET_HEADER: ""},
            {"Origin": "http://other.example"},
            {"Origin": "null"},
            {"Host": "other.example"},
        ]:
            for endpoint in ("session", "grade", "thumbnails"):
                assert post_request(server, endpoint, body, **headers).status_code == 403
        assert post_request(server, "grade", body | {"grade": "fine"}).status_code == 422
        assert post_request(server, "grade", body | {"outline_hash": "1"}).status_code == 409
        assert httpx.get(server.url.partition("#")[0] + "api/session", trust_env=False).is_client_error
        assert read_grades(study / "run/grades.sqlite").empty
        assert post_request(server, "grade", body).status_code == 200


def test_review_names_corrupt_order_file(study):
    (study / "run/grading_order.parquet").write_text("corrupt")
    with pytest.raises(InputError, match=r"grading_order\.parquet is corrupt"):
        nuclens.review(study / "run")


def test_grades_stay_attached_to_unchanged_outlines_after_resegmentation(study, caplog):
    graded_nuclei = grade_nuclei(study, "a", lambda row: "good" if row.label % 2 else "reject")
    labels = tifffile.imread(study / "run/labels/tumour.ome.tif").astype(int)
    labels[tuple(np.argwhere(labels == 1)[0])] = 0
    save_tiff(study / "masks/tumour.tif", np.where(labels, 5000 - labels, 0).astype(np.uint16))
    with nuclens.review(study / "run") as server:
        run = nuclens.measure(study / "images/tumour.tif", study / "masks", study / "run")
        stale_nucleus = {"image_id": "tumour", "outline_hash": str(graded_nuclei["outline_hash"][3])}
        assert "segmented again" in post_request(server, "thumbnails", stale_nucleus).json()["error"]
    grades = run.read_nuclei().set_index("label")["review_grade"]
    assert np.isnan(grades[4999])
    assert grades.drop(4999).tolist() == (grades.drop(4999).index % 2).tolist()
    nuclens.fit_ranker(run, study / "r.json")
    assert "1 graded outlines are manual or no longer" in caplog.text
    assert nuclens.segment(study / "images", study / "run").read_nuclei()["review_grade"].count() < 5
    restored_nuclei = nuclens.segment(study / "images", study / "run", method="fiji-like").read_nuclei()
    assert restored_nuclei["review_grade"].count() == len(graded_nuclei)


def test_grades_override_predicted_quality_in_selection(study):
    nuclei = grade_nuclei(study, "a", lambda row: "reject" if row.quality > 0.5 else "good")
    selected_nuclei = nuclens.rank(study / "run", where="image = tumour").selected
    assert set(selected_nuclei["label"]) == set(nuclei.query("quality <= 0.5 and not on_border")["label"])


def test_fit_ranker_identifies_noisiest_of_three_reviewers(study):
    rng = np.random.default_rng(0)
    for reviewer, noise in [("noiseless", 0), ("<i>typical", 0.1), ("noisy", 1.5)]:
        grade_nuclei(
            study,
            reviewer,
            lambda row, noise=noise: "good" if row.eccentricity + rng.normal(0, noise) < 0.7 else "reject",
        )
    ranker_fit = nuclens.fit_ranker(study / "run", study / "r.json")
    validation = ranker_fit.validation
    assert validation.reviewers.set_index("reviewer")["roc_area"].idxmin() == "noisy"
    assert validation.reviewer_subsets["reviewers"].tolist() == [1, 1, 1, 2, 2, 2, 3]
    assert validation.feature_importance.index[0] == "eccentricity"
    assert validation.roc_area > validation.roc_area_before
    assert "<i>" not in ranker_fit.report.read_text("utf-8")


@pytest.mark.parametrize(
    ("grade_count", "expected_message"),
    [(0, "has no grades"), (5, "Only 5 nuclei"), (30, "all of one class")],
)
def test_rank_fit_rejects_insufficient_grades(cli, study, grade_count, expected_message):
    grade_nuclei(study, "a", lambda row: "good", grade_count)
    exit_status, _, error_lines = cli("rank", study / "run", "--fit", "-o", study / "r.json")
    assert exit_status == 2
    assert not (study / "r.json").exists()
    assert expected_message in error_lines[0]


def test_rank_rejects_grade_store_with_newer_format_version(cli, study):
    with closing(sqlite3.connect(study / "run/grades.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    _, _, error_lines = cli("rank", study / "run")
    assert "newer nuclens" in error_lines[0]
    assert (study / "run/nuclei.csv").exists()


def test_rank_fit_recommends_ranker_only_if_it_improves(cli, study):
    rng = np.random.default_rng(0)
    grade_nuclei(study, "a", lambda row: rng.choice(["good", "reject"]))
    _, stdout, _ = cli("rank", study / "run", "--fit", "-o", study / "r.json")
    assert "Cannot tell" in stdout
    assert "squared error on held-out nuclei" in stdout
    assert "--ranker" not in stdout
    grade_nuclei(study, "a", lambda row: "good" if row.eccentricity < 0.7 else "reject")
    _, stdout, _ = cli("rank", study / "run", "--fit", "-o", study / "r.json")
    assert "is better. To use it" in stdout
