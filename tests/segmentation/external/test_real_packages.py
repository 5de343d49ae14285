"""Compare each adapter with its real package. NUCLENS_PYTHON_<PACKAGE> selects the interpreter."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_f1, draw_discs

import nuclens


@pytest.mark.parametrize("package", ["stardist", "cellpose3", "cellpose4", "mesmer", "instanseg"])
def test_adapter_matches_direct_call(package, tmp_path):
    variable_name = f"NUCLENS_PYTHON_{package.upper()}"
    interpreter = os.environ.get(variable_name)
    if not interpreter:
        pytest.skip(f"opt in with {variable_name}")
    image, true_labels = draw_discs((80, 96), [(18, 20), (22, 70), (58, 30), (60, 72)], 24)
    np.save(tmp_path / "image.npy", image)
    np.save(tmp_path / "true_labels.npy", true_labels)
    subprocess.run([interpreter, Path(__file__).with_name("make_model.py"), package, tmp_path], check=True)
    expected_labels = np.load(tmp_path / "expected_labels.npy")
    assert len(np.unique(expected_labels)) > 2
    method = f"{package.rstrip('34')}:python={interpreter}"
    result = nuclens.segment(image, method=method, model=tmp_path / "model", pixel_size_um=0.4)
    assert compute_f1(expected_labels, result.labels, 1) == 1
    (tmp_path / "invalid_model").write_text("not a model")
    with pytest.raises(nuclens.UsageError, match="could not load its model"):
        nuclens.segment(image, method=method, model=tmp_path / "invalid_model")
