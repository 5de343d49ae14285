"""Tests of the order of grading, on simulated tables."""

import numpy as np
import pandas as pd

from nuclens.quality.grading_order import sort_for_grading


def simulate_nuclei(images):
    """Return a table for `images`, a list of `(subject, nucleus_count, min_quality)`."""
    rng = np.random.default_rng(0)
    tables = [
        pd.DataFrame(
            {
                "subject": subject,
                "image": f"image{index}",
                "outline_hash": rng.integers(-(2**62), 2**62, nucleus_count),
                "on_border": rng.random(nucleus_count) < 0.2,
                "quality": rng.uniform(min_quality, 1, nucleus_count),
            }
        )
        for index, (subject, nucleus_count, min_quality) in enumerate(images)
    ]
    return pd.concat(tables, ignore_index=True)


def test_informative_order_alternates_between_subjects_and_their_images():
    nuclei = simulate_nuclei([("a", 2000, 0), ("a", 40, 0.98), ("b", 40, 0.98), ("c", 40, 0.9)])
    row_indices = sort_for_grading(nuclei, "informative")
    assert sorted(row_indices) == list(range(len(nuclei)))
    first_nuclei = nuclei.iloc[row_indices].query("not on_border")[:30]
    assert first_nuclei["image"].value_counts().sort_index().tolist() == [5, 5, 10, 10]


def test_informative_order_favors_uncertain_interior_nuclei_after_small_subjects_are_exhausted():
    nuclei = simulate_nuclei([("a", 2000, 0), *((name, 20, 0.9) for name in "bcdef")])
    first_nuclei = nuclei.iloc[sort_for_grading(nuclei, "informative")[:300]]
    assert first_nuclei["on_border"].mean() < 0.06
    assert (first_nuclei.query("subject == 'a'")["quality"] - 0.5).abs().mean() < 0.22


def test_random_order_is_independent_of_subject_and_quality():
    nuclei = simulate_nuclei([("a", 1800, 0), ("b", 200, 0.98)])
    first_nuclei = nuclei.iloc[sort_for_grading(nuclei, "random")[:500]]
    assert 0.06 < (first_nuclei["subject"] == "b").mean() < 0.14
