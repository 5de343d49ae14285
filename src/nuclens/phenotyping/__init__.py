"""Classification of nuclei by marker intensity."""
