"""Outline quality: the ranker, selection of nuclei, sample yield, and ranking and fusion of methods."""
