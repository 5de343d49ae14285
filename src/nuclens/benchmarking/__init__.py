"""Compare segmentation methods, by scores against ground truth or by estimates without ground truth."""
