"""Render the HTML templates. A report embeds its images, and needs neither JavaScript nor network access."""

import base64
import io
import math
from collections.abc import Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from nuclens.core.array_types import Array
from nuclens.io.atomic_writes import write_atomically

type RgbColor = tuple[int, int, int]

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"


def render_template(template_name: str, path: Path, context: object) -> None:
    """Render a template to `path`. The fields of the dataclass instance `context` are its variables."""
    html = _create_environment().get_template(template_name).render(vars(context))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")


def encode_jpeg(image: Array) -> bytes:
    """Encode a grayscale or RGB `image` of dtype uint8 as JPEG."""
    buffer = io.BytesIO()
    # Chroma subsampling would blur outlines that are one pixel wide.
    Image.fromarray(image).save(buffer, "JPEG", quality=88, subsampling=0)
    return buffer.getvalue()


def encode_jpeg_data_url(image: Array) -> str:
    """Return the result of `encode_jpeg` as a data URL."""
    return _format_data_url("image/jpeg", encode_jpeg(image))


def _encode_png_data_url(indexed_image: Array, palette: Sequence[RgbColor]) -> str:
    """Encode an indexed image, in which 0 is transparent and index i has the color `palette[i - 1]`."""
    image = Image.fromarray(indexed_image.astype(np.uint8))
    image.putpalette([0, 0, 0, *chain(*palette)])
    buffer = io.BytesIO()
    image.save(buffer, "PNG", transparency=0, compress_level=3)
    return _format_data_url("image/png", buffer.getvalue())


def _encode_svg_data_url(svg: bytes) -> str:
    return _format_data_url("image/svg+xml", svg)


def _format_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _format_number(value: float, printf_format: str) -> str:
    """Format `value` with a dash for NaN, thousands separators in integers, and no negative zero."""
    if math.isnan(value):
        return "–"
    if printf_format in ("%d", "%.0f"):
        return f"{round(value):,}"
    formatted_value = printf_format % value
    rounds_to_zero = not formatted_value.strip("+-0.%")
    return printf_format % 0 if rounds_to_zero else formatted_value


def _format_count(count: int, noun: str | None = None, plural: str | None = None) -> str:
    """Format `count` with thousands separators, followed by `noun` in the singular or the plural."""
    if noun is None:
        return f"{count:,}"
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "format_count": _format_count,
        "format_number": _format_number,
        "encode_jpeg": encode_jpeg_data_url,
        "encode_png": _encode_png_data_url,
        "encode_svg": _encode_svg_data_url,
    }
    environment.tests |= {"nan": math.isnan}
    return environment
