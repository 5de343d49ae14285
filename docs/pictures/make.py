"""Regenerate the screenshots in the guides from the demo's reports. This script requires Chromium.

python docs/pictures/make.py
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Page, sync_playwright

import nuclens

VIEWPORT_WIDTH_PX = 1200
VIEWPORT_HEIGHT_PX = 700
TOP_MARGIN_PX = 12
JPEG_QUALITY = 80


def save_screenshot(page: Page, file_stem: str, top_selector: str, height_px: int) -> None:
    """Save `height_px` pixel rows of `page` as JPEG, from the element that matches `top_selector`."""
    top_px = page.wait_for_selector(top_selector).bounding_box()["y"] - TOP_MARGIN_PX
    page.wait_for_load_state("networkidle")
    page.screenshot(
        path=Path(__file__).with_name(f"{file_stem}.jpg"),
        clip={"x": 0, "y": max(top_px, 0), "width": VIEWPORT_WIDTH_PX, "height": height_px},
        full_page=True,
        quality=JPEG_QUALITY,
    )


def save_guide_screenshots(page: Page, working_directory: Path) -> None:
    """Run the demo and a benchmark in `working_directory`, and capture their reports and the review page."""
    demo_directory = working_directory / "demo"
    run = nuclens.demo(demo_directory).run
    page.goto(run.folder.report.as_uri())
    save_screenshot(page, "outlines", "h2:text-is('Outlines')", height_px=790)
    save_screenshot(page, "spots", "h2:text-is('Nuclei and their spots')", height_px=440)
    save_screenshot(page, "shifts", "h2:text('repositioned')", height_px=650)

    study_directory = demo_directory / "simulated"
    benchmark_directory = working_directory / "scores"
    nuclens.benchmark(
        study_directory / "truth",
        benchmark_directory,
        images=study_directory / "images",
        methods=["network", "fiji-like", "qupath-like"],
    )
    page.goto((benchmark_directory / "report.html").as_uri())
    save_screenshot(page, "scores", "h1", height_px=800)

    save_review_screenshot(page, run)


def save_review_screenshot(page: Page, run: nuclens.Run) -> None:
    """Capture the review page, after a few simulated grades that fill its list."""
    with nuclens.review(run, reviewer="simulated") as server:
        page.goto(server.url)
        for key in "gmgr":
            page.wait_for_selector("body[aria-busy=false]")
            page.keyboard.press(key)
        page.wait_for_selector("body[aria-busy=false]")
        save_screenshot(page, "review", "h1", height_px=680)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        viewport = {"width": VIEWPORT_WIDTH_PX, "height": VIEWPORT_HEIGHT_PX}
        save_guide_screenshots(browser.new_page(viewport=viewport), Path(temporary_directory))
