"""Simulate tissue images with ground-truth labels, for the demo, the tests and training."""

from nuclens.simulation.layout import Scene
from nuclens.simulation.tissue import SCENES, Tissue, simulate_marker, simulate_specimen, simulate_tissue

__all__ = ["SCENES", "Scene", "Tissue", "simulate_marker", "simulate_specimen", "simulate_tissue"]
