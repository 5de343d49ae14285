import io
import re

import numpy as np
import pandas as pd
from helpers import draw_discs, save_ome_tiff, save_tiff
from PIL import Image

import nuclens
from nuclens.reporting import run_report
from nuclens.runs.grade_store import add_grade


def count_outline_pixels(page):
    """Count the pixels that have the outline's orange color in a screenshot of the second overlay."""
    screenshot = page.locator(".image-stack").nth(1).screenshot()
    rgb = np.asarray(Image.open(io.BytesIO(screenshot))).astype(int)
    return (rgb[..., 0] - rgb[..., 2] > 80).sum()


def test_report_is_self_contained_escapes_names_and_toggles_outlines(page, tmp_path, tissue):
    path = save_ome_tiff(tmp_path / "a.ome.tif", np.tile(tissue.image, (4, 4)), "YX", ["DAPI <script>"])
    run = nuclens.segment(path, tmp_path / "run")
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(run.folder.report.as_uri())
    assert [url for url in requested_urls if not url.startswith("data:")] == [run.folder.report.as_uri()]
    assert f"{len(run.read_nuclei()):,} nuclei in 1 image" in page.inner_text("body")
    assert "<script>" in page.inner_text("table")
    assert page.locator("script").count() == 0
    assert count_outline_pixels(page) > 1000
    close_up = page.locator(".image-stack").nth(1)
    initial_width = close_up.bounding_box()["width"]
    close_up.click()
    assert close_up.bounding_box()["width"] > 1.5 * initial_width
    page.get_by_role("button", name="Close").click()
    assert close_up.bounding_box()["width"] == initial_width
    page.uncheck("#show-outlines")
    assert count_outline_pixels(page) == 0


def test_report_lists_all_images_and_limits_overlay_count(tmp_path, monkeypatch):
    monkeypatch.setattr(run_report, "MAX_OVERLAY_IMAGES", 2)
    for index in range(5):
        save_tiff(tmp_path / "in" / f"field{index}.tif", draw_discs((64, 64), [(30, 30)], 16)[0])
    html = nuclens.segment(tmp_path / "in", tmp_path / "run").folder.report.read_text("utf-8")
    assert all(f"field{index}" in html for index in range(5))
    assert html.count("<figure") == 2
    assert "2 of the 5 images are shown" in html


def test_stated_rules_give_reported_selection_and_median_diameter(study):
    run = nuclens.open_run(study / "run")
    graded_nuclei = pd.DataFrame(run.read_image_nuclei(run.images[0])).query("not on_border")
    graded_hashes = graded_nuclei.sort_values("quality")["outline_hash"].tolist()
    for outline_hash, grade in [(graded_hashes[0], "good"), *((key, "reject") for key in graded_hashes[-3:])]:
        add_grade(run.folder.grades, "simulated", run.images[0].id, outline_hash, grade)
    nuclens.rank(study / "run")
    html = run.folder.report.read_text("utf-8")
    text = " ".join(re.sub(r"<[^>]+>", " ", html).split())
    interior_nuclei = pd.read_csv(study / "run/nuclei.csv").query("not on_border")

    assert "those that are not on the image border, with a quality of 0.5 or more" in text
    assert "review_grade of 0.75 or more counts as a quality of 1, and one of 0.25 or less excludes" in text
    selected_nuclei = interior_nuclei.query(
        "(quality >= 0.5 or review_grade >= 0.75) and not review_grade <= 0.25"
    )
    assert f"The number of selected nuclei is {len(selected_nuclei)} " in text

    assert "Median diameter (px), excluding nuclei on the image border" in text
    for image_id, median_diameter in interior_nuclei.groupby("image")["diameter_px"].median().items():
        assert re.search(rf"{image_id} \d+ {median_diameter:.1f} ", text)

    nuclens.rank(study / "run", weighted=True)
    assert "The weights of the selected nuclei sum to" in run.folder.report.read_text("utf-8")
