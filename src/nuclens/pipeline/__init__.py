"""The pipeline stages that create a run from images, and those that operate on an existing run."""
