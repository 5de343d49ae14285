"""The napari plugin, which needs the `view` extra. napari.yaml declares its widgets."""
