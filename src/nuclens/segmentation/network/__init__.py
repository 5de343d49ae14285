"""Inference with the built-in outline and size networks. docs/model-card.md describes the method."""
