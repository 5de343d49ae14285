"""Test the review page in a real browser. All grades are simulated."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from helpers import save_tiff
from playwright.sync_api import expect

import nuclens
from nuclens.io.atomic_writes import write_json
from nuclens.quality.ranker import Ranker, Term
from nuclens.runs.grade_store import read_grades

SHAPE_RANKER = Ranker(-3, (Term("solidity", 0.8, 1, 30),))


@pytest.fixture(scope="module")
def template_run(simulated_study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    write_json(directory / "ranker.json", SHAPE_RANKER.to_dict())
    return nuclens.measure(
        simulated_study / "images",
        simulated_study / "truth",
        directory / "run",
        ranker=directory / "ranker.json",
    )


@pytest.fixture
def run_path(template_run, tmp_path):
    return shutil.copytree(template_run.folder.path, tmp_path / "run")


@pytest.fixture
def page(shared_browser):
    """Return a page whose context can open more tabs, and fail the test on an uncaught JavaScript error."""
    context = shared_browser.new_context()
    errors = []
    context.on("weberror", lambda error: errors.append(error.error))
    yield context.new_page()
    context.close()
    assert errors == []


def wait_for_nucleus(page):
    """Wait until the page accepts input, and return the name of the displayed nucleus."""
    page.wait_for_function("() => document.body.ariaBusy === 'false'")
    return page.text_content("#nucleus-name")


def open_page(page, server):
    page.goto(server.url)
    return wait_for_nucleus(page)


def press_keys(page, *keys):
    """Press each of `keys`, and return the name of the nucleus that is displayed after each."""
    names = []
    for key in keys:
        page.keyboard.press(key)
        names.append(wait_for_nucleus(page))
    return names


def click_in_list(page, nucleus_name, action):
    row = page.locator("#grade-rows li", has=page.get_by_text(nucleus_name, exact=True))
    row.locator(f"[value={action}]").click()
    return wait_for_nucleus(page)


def list_grades(run_path, column="grade"):
    return read_grades(run_path / "grades.sqlite")[column].tolist()


def read_grades_by_name(run_path):
    nuclei = nuclens.open_run(run_path).read_nuclei().dropna(subset="review_grade")
    return {f"{row.label} in {row.image}": row.review_grade for row in nuclei.itertuples()}


def test_keyboard_grades_skips_and_undoes(page, run_path):
    nuclei = nuclens.open_run(run_path).read_nuclei().query("not on_border").nlargest(4, "quality")
    names = [f"{row.label} in {row.image}" for row in nuclei.itertuples()]
    with nuclens.review(run_path, order="ranked", where="not on_border") as server:
        open_page(page, server)
        expect(page.locator("#message")).to_contain_text("your name")
        page.keyboard.type("<b>grm</b>")
        assert press_keys(page, "Enter") == names[:1]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [400] * 4
        assert press_keys(page, "g", "R", "u", "2", "s") == [names[index] for index in (1, 2, 1, 2, 3)]
        expect(page.locator("#progress")).to_contain_text("<b>grm</b> has graded 2")
        assert press_keys(page, "u") == [names[2]]  # Undo reverts the skip, not the grade before it.
    assert read_grades_by_name(run_path) == {names[0]: 1, names[1]: 0.5}


def test_repeated_click_or_key_grades_one_nucleus(page, run_path):
    with nuclens.review(run_path, reviewer="a") as server:
        open_page(page, server)
        page.hover("#good")
        for click_count in (1, 2):  # The second click of a slow double click finds the next nucleus ready.
            page.mouse.down(click_count=click_count)
            page.mouse.up(click_count=click_count)
            wait_for_nucleus(page)
        assert list_grades(run_path) == ["good"]
        page.evaluate(
            """() => new MutationObserver((_, observer) => {
                observer.disconnect();
                const event = new KeyboardEvent("keydown", {key: "r", bubbles: true});
                setTimeout(() => document.body.dispatchEvent(event), 50);
            }).observe(document.getElementById("nucleus-name"), {childList: true})"""
        )
        press_keys(page, "r")
        assert list_grades(run_path) == ["good", "reject"]


def test_second_reviewer_keeps_name_and_order_after_reload(page, run_path):
    with nuclens.review(run_path, reviewer="First") as server:
        open_page(page, server)
        press_keys(page, "g")
        page.fill("#reviewer", "Second")
        press_keys(page, "Enter")
        page.select_option("#order", "random")
        name = wait_for_nucleus(page)
        page.reload()
        assert wait_for_nucleus(page) == name
        assert (page.input_value("#reviewer"), page.input_value("#order")) == ("Second", "random")
        press_keys(page, "r")
        assert list_grades(run_path, "reviewer") == ["First", "Second"]

        new_tab = page.context.new_page()
        open_page(new_tab, server)
        expect(new_tab.locator("#message")).to_contain_text("your name")
        new_tab.fill("#reviewer", " FIRST ")
        press_keys(new_tab, "Enter")
        expect(new_tab.locator("#progress")).to_contain_text("First has graded 1")


def test_name_entered_during_request_applies_to_next_grade(page, run_path):
    with nuclens.review(run_path, reviewer="First") as server:
        open_page(page, server)
        held_routes = []
        page.route("**/api/grade", lambda route: held_routes.append(route))
        page.keyboard.press("g")
        page.fill("#reviewer", "Second")
        page.keyboard.press("Enter")
        assert list_grades(run_path) == []
        held_routes[0].continue_()
        page.unroute("**/api/grade")
        expect(page.locator("#progress")).to_contain_text("Second has graded 0")
        wait_for_nucleus(page)
        press_keys(page, "r")
    assert list_grades(run_path, "reviewer") == ["First", "Second"]


def test_list_edits_one_grade_and_keeps_later_ones(page, run_path):
    with nuclens.review(run_path, reviewer="a") as server:
        first, second, third, fourth = open_page(page, server), *press_keys(page, "g", "g", "g")
        assert click_in_list(page, first, "reject") == fourth
        assert page.locator("#grade-rows .name").all_inner_texts() == [third, second, first]
        assert page.locator("[aria-pressed=true]").all_inner_texts() == ["Good", "Good", "Reject"]
        assert click_in_list(page, second, "open") == second
        expect(page.locator("#nucleus-grade")).to_have_text("Your grade: good")
        assert press_keys(page, "m") == [fourth]
        assert click_in_list(page, first, "remove") == first
        assert read_grades_by_name(run_path) == {second: 0.5, third: 1}
        press_keys(page, "u")
    assert read_grades_by_name(run_path) == {first: 0, second: 0.5, third: 1}


def test_tabs_neither_overwrite_nor_undo_each_others_grades(page, run_path):
    other_tab = page.context.new_page()
    with nuclens.review(run_path, reviewer="a") as server:
        first = open_page(page, server)
        assert open_page(other_tab, server) == first
        (second,) = press_keys(page, "g")
        assert press_keys(other_tab, "r") == [second]
        expect(other_tab.locator("#message")).to_contain_text('already has your grade "good"')
        press_keys(other_tab, "m")
        assert press_keys(page, "u") == [first]
        assert read_grades_by_name(run_path) == {second: 0.5}
        click_in_list(page, second, "good")
        press_keys(other_tab, "u")
        expect(other_tab.locator("#message")).to_contain_text("Nothing was changed")
    assert read_grades_by_name(run_path) == {second: 1}


def test_messages_after_failed_requests_match_stored_grades(page, run_path):
    message = page.locator("#message")

    def discard_response(route):
        route.fetch()
        route.abort()

    with nuclens.review(run_path, reviewer="a") as server:
        open_page(page, server)
        page.route("**/api/thumbnails", lambda route: route.abort())
        press_keys(page, "g", "g", "r")  # The second nucleus may have been prefetched, but not the third.
        assert set(list_grades(run_path)) == {"good"}
        expect(message).to_contain_text('The grade "good" was saved. The next nucleus could not be loaded.')
        page.unroute("**/api/thumbnails")
        page.click("#retry")
        wait_for_nucleus(page)

        page.route("**/api/grade", discard_response)
        press_keys(page, "m")
        page.unroute("**/api/grade")
        expect(message).to_contain_text("did not confirm")
        press_keys(page, "m")
        expect(message).to_contain_text('already has your grade "maybe"')
        assert list_grades(run_path).count("maybe") == 1
    press_keys(page, "g")
    expect(message).to_contain_text("restart it")


def test_page_explains_grades_of_replaced_or_filtered_outlines(page, run_path, simulated_study, tmp_path):
    with nuclens.review(run_path, reviewer="a", where="not on_border") as server:
        names = [open_page(page, server), *press_keys(page, "g", "g", "g")]
    replaced_id, filtered_id, kept_id = (name.split()[-1] for name in names[:3])
    shutil.copytree(simulated_study / "truth", tmp_path / "masks")
    mask_path = tmp_path / f"masks/{replaced_id}.tif"
    save_tiff(mask_path, np.roll(tifffile.imread(mask_path), 1, axis=0))
    write_json(tmp_path / "ranker.json", SHAPE_RANKER.to_dict())
    nuclens.measure(simulated_study / "images", tmp_path / "masks", run_path, ranker=tmp_path / "ranker.json")
    with nuclens.review(run_path, reviewer="a", where=f"image != {filtered_id}") as server:
        open_page(page, server)
        expect(page.locator("#progress")).to_contain_text("a has graded 1 of")
        expect(page.locator("#grade-rows .name")).to_contain_text(kept_id)
        expect(page.locator("#other-grades")).to_contain_text("as after a new segmentation: 1.")
        expect(page.locator("#other-grades")).to_contain_text("--where excludes here: 1.")


def test_new_ranker_keeps_order_for_next_reviewer(page, run_path, tmp_path):
    def fetch_queue(reviewer):
        with nuclens.review(run_path, reviewer=reviewer) as server:
            with page.expect_response("**/api/queue") as response:
                name = open_page(page, server)
            return name, response.value.json()["nuclei"]

    first_queue = fetch_queue("First")
    write_json(tmp_path / "new.json", replace(SHAPE_RANKER, intercept=-7).to_dict())
    nuclens.rank(run_path, ranker=tmp_path / "new.json")
    assert fetch_queue("Second") == first_queue
    (run_path / "grading_order.parquet").unlink()
    assert fetch_queue("Third") != first_queue
