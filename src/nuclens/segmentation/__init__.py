"""Instance segmentation of nuclei in a 2D image, by the built-in networks or by other methods."""
