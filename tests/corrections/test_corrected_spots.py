import numpy as np
import pandas as pd
from correction_helpers import read_labels

import nuclens


def test_spots_follow_corrections_and_undo(fish_run):
    before = nuclens.fish("run", {"G": "G"}).run
    spots_before = before.read_spots()
    first_label, second_label = spots_before.query("image == 'P0' and not on_border")["label"].unique()[:2]
    labels = read_labels("P0")
    labels[labels == first_label] = 0
    rows, columns = np.nonzero(labels == second_label)
    labels[rows.min(), columns[rows == rows.min()]] = 0
    after = nuclens.correct("run", {"P0": labels}).run
    spots = after.read_spots().query("image == 'P0'")
    assert first_label not in set(spots["label"])
    assert set(spots.query("label == @second_label")["quality"]) == {1}
    assert after.images[1].stage_keys == before.images[1].stage_keys
    pd.testing.assert_frame_equal(
        nuclens.segment("images", "run", samples="samples.csv").read_spots(), after.read_spots()
    )
    pd.testing.assert_frame_equal(nuclens.correct("run", undo=True).run.read_spots(), spots_before)
