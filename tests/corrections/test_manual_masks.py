import numpy as np
import pandas as pd
import tifffile
from correction_helpers import read_labels, read_nuclei

import nuclens


def test_manual_masks_are_all_selected_unless_on_border(cli, disc_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = tifffile.imread(disc_study / "truth/a.tif")
    labels[120:124, 20:60] = 100  # The image has no nucleus here.
    labels[140:, 100:120] = 101
    tifffile.imwrite("a.tif", labels)
    command = ("measure", disc_study / "images/a.ome.tif", "--masks", "a.tif", "-o", "run")
    assert cli(*command, "--manual")[0] == 0
    assert set(read_nuclei()["origin"]) == {"manual"}
    assert set(pd.read_csv("run/selected.csv")["label"]) == {*range(1, 19), 100}
    assert "drops --manual" in cli(*command, "--config", "run/run.json")[2][0]
    assert set(read_nuclei()["origin"]) == {"imported"}
    assert 100 not in set(pd.read_csv("run/selected.csv")["label"])


def test_arrays_have_origin(tissue):
    results = [
        nuclens.segment(tissue.image),
        nuclens.measure(tissue.image, tissue.labels),
        nuclens.measure(tissue.image, tissue.labels, manual=True),
    ]
    assert [set(result.nuclei["origin"]) for result in results] == [{"automatic"}, {"imported"}, {"manual"}]
    assert set(results[-1].nuclei["quality"]) == {1}


def test_manual_run_can_be_corrected(disc_study, tmp_path):
    run = nuclens.measure(disc_study / "images", disc_study / "truth", tmp_path / "run", manual=True)
    labels = read_labels(run=tmp_path / "run")
    labels[labels == 1] = 0
    labels[120:135, 60:80] = 500
    nuclei = nuclens.correct(run, {"a": labels}).run.read_nuclei()
    assert sorted(nuclei.query("image == 'a'")["label"]) == np.unique(labels)[1:].tolist()
    assert set(zip(nuclei["origin"], nuclei["quality"], strict=True)) == {("manual", 1)}


def test_agree_keeps_all_interior_nuclei_of_manual_run_only(fish_run):
    nuclens.measure("images", "truth", "manual", manual=True, samples="samples.csv")
    for name in ("manual", "run"):
        nuclens.fish(name, {"G": "G"})
        nuclens.rank(name, top=3)
    interior_spot_count = len(nuclens.open_run("manual").read_spots().query("not on_border"))
    metadata = nuclens.agree("manual", "run").metadata
    assert metadata.spot_count_a == interior_spot_count > 4 * metadata.spot_count_b
    assert ["drawn manually" in selection for selection in metadata.selections] == [True, False]
    assert nuclens.agree("run", "manual").metadata.spot_count_b == interior_spot_count
