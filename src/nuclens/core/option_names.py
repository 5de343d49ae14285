"""Conversion of Python keyword argument names to command-line option names."""

_IRREGULAR_FLAGS = {"channel_names": "--marker-sheet"}


def format_flag(keyword: str) -> str:
    """Return the option for `keyword`, without its unit: `pixel_size_um` becomes `--pixel-size`."""
    name = keyword.removesuffix("_um").removesuffix("_px")
    return _IRREGULAR_FLAGS.get(keyword, "--" + name.replace("_", "-"))
