"""Measure the position, size, shape and intensity of each object in a label image."""

from nuclens.measurement.quality_features import measure_features

__all__ = ["measure_features"]
