"""Connected-component labeling and label cleanup."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from skimage.measure import label

from nuclens.core.label_operations import clean_labels, label_connected_components

label_images = arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.integers(0, 2))


def parse_labels(label_text):
    """Return a label image from `label_text`: space-separated rows of digits, with "." for label 0."""
    return np.array([[int(digit) for digit in row] for row in label_text.replace(".", "0").split()], np.int32)


@given(label_images)
def test_connected_components_match_scikit_image(labels):
    components, component_labels, component_areas = label_connected_components(labels)
    assert np.array_equal(components + 1, label(labels + 1, connectivity=1))
    assert np.array_equal(component_labels[components], labels)
    assert np.array_equal(component_areas, np.bincount(components.ravel()))


@given(label_images, st.integers(1, 5))
def test_clean_labels_returns_connected_objects_of_min_area(labels, min_area_px):
    cleaned_labels = clean_labels(labels, float(min_area_px))
    assert label(cleaned_labels, connectivity=1).max() == cleaned_labels.max()
    assert (np.bincount(cleaned_labels.ravel())[1:] >= min_area_px).all()


def test_clean_labels_fills_holes_and_merges_or_removes_small_components():
    labels = parse_labels("555...7 5.52... 555..55 ..5..55 5.5....")
    expected_labels = parse_labels("111.... 1111... 111..22 ..1..22 ..1....")
    assert np.array_equal(clean_labels(labels, 3.0), expected_labels)


def test_clean_labels_does_not_fill_gap_between_two_objects():
    labels = parse_labels("1122 1..2 1122")
    assert np.array_equal(clean_labels(labels, 1.0), labels)
