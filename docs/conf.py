"""Sphinx configuration. CONTRIBUTING.md gives the build command.

The source directory is the repository root, so that the relative links between README.md and docs/ work
both in the HTML output and in a Markdown viewer.
"""

from pathlib import Path

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx

import nuclens

project = "nuclens"
release = nuclens.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/**"]
# Without exclusions, Sphinx would traverse the virtual environments and the build output.
exclude_patterns = [path.name for path in Path(__file__).parents[1].glob("*/") if path.name != "docs"]
myst_heading_anchors = 3
smartquotes = False  # Smart quotes would convert the "--" of an option in a docstring to a dash.

default_role = "literal"
autodoc_member_order = "groupwise"
autodoc_class_signature = "separated"
autodoc_default_options = {"members": True, "undoc-members": True, "exclude-members": "__init__,__new__"}
napoleon_google_docstring = False
napoleon_use_ivar = True  # An Attributes section would otherwise duplicate the dataclass fields.
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"nuclens {release}"
html_show_copyright = False
html_extra_path = ["index.html"]

SIDEBAR_SECTIONS = {
    "Guides": [
        "docs/guides/finding-nuclei",
        "docs/guides/choosing-a-segmenter",
        "docs/guides/trusting-nuclei",
        "docs/guides/correcting-outlines",
        "docs/guides/gene-position",
    ],
    "Reference": [
        "docs/commands",
        "docs/python",
        "docs/api",
        "docs/columns",
        "docs/features",
        "docs/run-folder",
    ],
    "Input": ["docs/images", "docs/layouts", "docs/sample-sheets", "docs/masks", "docs/slides"],
    "Methods": [
        "docs/methods",
        "docs/scoring",
        "docs/training",
        "docs/quality",
        "docs/corrections",
        "docs/fish",
    ],
    "Evidence": ["docs/model-card", "docs/benchmarks", "docs/timings", "docs/papers"],
    "Development": ["docs/architecture", "CONTRIBUTING", "CHANGELOG"],
}


def append_sidebar(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Append the toctree directives to the root document, so that README.md remains plain Markdown."""
    if document_name == root_doc:
        for caption, pages in SIDEBAR_SECTIONS.items():
            source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```"])


def append_api_entries(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Append an autodoc directive for every public name to the API reference, grouped by object type."""
    if document_name != "docs/api":
        return
    sections: dict[str, list[str]] = {"Functions": [], "Classes": [], "Exceptions": []}
    for name in nuclens.__all__:
        public_object = getattr(nuclens, name)
        if not isinstance(public_object, type):
            sections["Functions"].append(f".. autofunction:: {name}")
        elif issubclass(public_object, Exception):
            sections["Exceptions"].append(f".. autoexception:: {name}")
        else:
            sections["Classes"].append(f".. autoclass:: {name}")
    for title, directives in sections.items():
        source[0] += "\n\n".join(["", f"{title}\n{'-' * len(title)}", *directives])


def prepend_empty_type(
    app: Sphinx, object_type: str, name: str, documented_object: object, options: object, lines: list[str]
) -> None:
    """Prepend ": " to the docstring of an attribute or a property.

    Napoleon would otherwise parse the text before the first colon as a type.
    """
    if object_type in ("attribute", "property") and lines and lines[0]:
        lines[0] = f": {lines[0]}"


def setup(app: Sphinx) -> None:
    app.add_lexer("csv", TextLexer)  # Pygments has no CSV lexer.
    app.connect("source-read", append_sidebar)
    app.connect("source-read", append_api_entries)
    app.connect("autodoc-process-docstring", prepend_empty_type, priority=400)  # Napoleon runs at 500.
