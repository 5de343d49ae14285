"""Interpretation of image files: grouping, axes, channels and pixel size."""
