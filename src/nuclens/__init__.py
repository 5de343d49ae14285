"""Find and measure the nuclei in fluorescence tissue images."""

import os

import lazy_loader

__version__ = "0.2.0"

# onnxruntime would report each use to Microsoft, with an id of the machine. It reads this as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The public names are in __init__.pyi. Each loads when it is first used, so that `nuclens --help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
