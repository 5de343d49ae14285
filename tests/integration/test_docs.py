"""Check that the manual's examples run, its links resolve, and it covers the public interface."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import nuclens
from nuclens.cli.app import app

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE_TEXTS = {
    path: path.read_text("utf-8")
    for path in [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")]
}
GUIDE_PATHS = sorted(path for path in PAGE_TEXTS if path.parent.name == "guides")
PYTHON_EXAMPLES = [
    pytest.param(code, id=f"{path.stem}-{index}")
    for path in sorted(set(PAGE_TEXTS) - set(GUIDE_PATHS))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", PAGE_TEXTS[path], re.DOTALL))
]
OPTION_PATTERN = re.compile(r"--[a-z-]+")
# The manual documents --output as -o, and the others by their negative form, such as --no-markers.
ALTERNATIVE_OPTION_NAMES = {"--output", "--markers", "--check-content", "--browser"}


def get_page_text(page_name):
    return PAGE_TEXTS[REPOSITORY_ROOT / "docs" / f"{page_name}.md"]


def list_heading_anchors(page_path):
    """Return the anchors that GitHub and MyST generate for the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", page_path.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("code", PYTHON_EXAMPLES)
def test_python_example_runs(code, tmp_path, monkeypatch, request):
    if "nuclens.train" in code:
        request.getfixturevalue("torch")
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("guide_path", GUIDE_PATHS, ids=lambda path: path.stem)
def test_guide_code_blocks_run(guide_path, demo_comparison, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # `nuclens.demo` is slow, so it is mocked and the run directory of `demo_comparison` is copied.
    monkeypatch.setattr(nuclens, "demo", lambda *_, **__: demo_comparison)
    shutil.copytree(demo_comparison.run.folder.path, "demo")
    monkeypatch.setattr(nuclens.ReviewServer, "wait", lambda _: None)
    monkeypatch.setattr("webbrowser.open", lambda _: None)
    code_blocks = re.findall(r"```(sh|python)\n(.*?)```", PAGE_TEXTS[guide_path], re.DOTALL)
    assert len(code_blocks) > 3
    for language, code in code_blocks:
        if language == "python":
            exec(code, {})
            continue
        for command_line in code.splitlines():
            exit_status, _, error_lines = cli(*shlex.split(command_line)[1:])
            assert (exit_status, error_lines) == (0, []), command_line


def test_relative_links_resolve():
    links = [
        (page_path, link)
        for page_path, page_text in PAGE_TEXTS.items()
        for link in re.findall(r"\]\((?!https:)([^)]+)", page_text)
    ]
    assert links
    for page_path, link in links:
        relative_path, _, anchor = link.partition("#")
        target_path = (page_path.parent / relative_path).resolve() if relative_path else page_path
        assert target_path.exists(), (page_path, link)
        if anchor:
            assert anchor in list_heading_anchors(target_path), (page_path, link)


@pytest.mark.parametrize("command", [name for name in app if not name.startswith("-")])
def test_command_options_are_documented(cli, command):
    section_pattern = r"^## (.*?)\n(.*?)(?=^## |\Z)"
    sections = dict(re.findall(section_pattern, get_page_text("commands"), re.DOTALL | re.MULTILINE))
    documentation = sections["Shared options"] + sections[command]
    if command == "measure":
        documentation += sections["segment"]
    _, help_text, _ = cli(command, "--help")
    options = set(OPTION_PATTERN.findall(help_text))
    assert options
    assert options - set(OPTION_PATTERN.findall(documentation)) <= ALTERNATIVE_OPTION_NAMES


def test_public_names_are_documented():
    assert len(nuclens.__all__) > 20
    for name in nuclens.__all__:
        assert getattr(nuclens, name).__name__ == name
        assert re.search(rf"`{name}[`(]", get_page_text("python")), name
