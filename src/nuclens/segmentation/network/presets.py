"""The network methods, which trade speed for accuracy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NetworkPreset:
    """The model and the inference parameters of one network method.

    Attributes
    ----------
    weights_name
        The file name of the built-in outline network, without its extension.
    is_quantized
        Whether the model uses 8-bit arithmetic.
    uses_mirror_augmentation
        Whether the prediction is averaged with the prediction for the mirrored image.
    native_diameters_px
        The range of nuclear diameters for which an image is not resampled.
    upsampled_diameter_px
        The diameter to which smaller nuclei are upsampled.
    flow_step_count
        The number of subpixel steps that each pixel takes along the predicted vectors.
    flow_doubling_count
        The number of pointer-jumping passes after the subpixel steps. Each pass doubles the path length
        at integer precision, which is faster but less accurate.
    """

    weights_name: str
    is_quantized: bool
    uses_mirror_augmentation: bool
    native_diameters_px: tuple[float, float]
    upsampled_diameter_px: float
    flow_step_count: int
    flow_doubling_count: int


DEFAULT_METHOD = "network"
NETWORK_PRESETS = {
    # Quantization saves 38% of the inference time, and leaves the mean validation F1 unchanged.
    # The second and the third subpixel step each raise the mean validation F1 by 0.002.
    DEFAULT_METHOD: NetworkPreset(
        weights_name="outlines",
        is_quantized=True,
        uses_mirror_augmentation=False,
        native_diameters_px=(12, 20),
        upsampled_diameter_px=15,
        flow_step_count=3,
        flow_doubling_count=4,
    ),
    # The larger model adds 0.007 to the mean validation F1, and the augmentation 0.006. Upsampling and
    # subpixel steps raise the F1 in dense tissue, by less than 0.01 each.
    "accurate": NetworkPreset(
        weights_name="large",
        is_quantized=False,
        uses_mirror_augmentation=True,
        native_diameters_px=(16, 20),
        upsampled_diameter_px=17.5,
        flow_step_count=12,
        flow_doubling_count=0,
    ),
}
