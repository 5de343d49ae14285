import numpy as np
import pytest
import skimage.data
import tifffile
from helpers import draw_discs, save_ome_tiff, save_tiff
from mock_distributions import install_distribution
from PIL import Image
from scipy import ndimage

import nuclens

RNG = np.random.default_rng(0)
TISSUE = nuclens.simulate_tissue((320, 320), diameter_px=22, scene="tumour", seed=2)
DENSE_IMAGE = nuclens.simulate_tissue((256, 256), scene="lymphoid", seed=2).image
SIGNAL = (TISSUE.image - TISSUE.image.min()) / np.ptp(TISSUE.image)
EOSIN = (8 * ndimage.gaussian_filter(RNG.normal(size=SIGNAL.shape), 6) + 0.5).clip(0, 1)
HE_IMAGE = (
    255 * np.exp(-2.5 * SIGNAL[..., None] * [0.65, 0.70, 0.29] - 0.6 * EOSIN[..., None] * [0.07, 0.99, 0.11])
).astype(np.uint8)
FEW_NUCLEI_IMAGE = draw_discs((256, 256), [(60, 70), (180, 90), (120, 200)], 14)[0]
IS_DEBRIS = draw_discs(SIGNAL.shape, [(60, 70), (200, 240)], 15)[1] > 0

REJECTED_IMAGES = {
    "H&E": (HE_IMAGE, "bright-field"),
    "grey H&E": (HE_IMAGE.mean(axis=2).astype(np.uint8), "dark objects on a bright background"),
    "real grey immunohistochemistry": (
        skimage.data.immunohistochemistry().mean(axis=2).astype(np.uint8),
        "dark objects",
    ),
    "inverted": ((255 - 255 * SIGNAL).astype(np.uint8), "dark objects"),
    "inverted 16-bit": (65535 - TISSUE.image.astype(np.uint16), "dark objects"),
    "inverted dense": ((DENSE_IMAGE.max() - DENSE_IMAGE).astype(np.uint16), "dark objects"),
    "inverted with a saturated background": (
        (300 - 300 * SIGNAL).clip(0, 255).astype(np.uint8),
        "dark objects",
    ),
    "inverted with three nuclei": (
        (FEW_NUCLEI_IMAGE.max() - FEW_NUCLEI_IMAGE).astype(np.uint16),
        "dark objects",
    ),
    "mask of 255": (255 * (TISSUE.labels > 0).astype(np.uint8), "binary mask"),
    "mask of 1": ((TISSUE.labels > 0).astype(np.uint16), "binary mask"),
    "inverted mask": (255 * (TISSUE.labels == 0).astype(np.uint8), "binary mask"),
    "labels": (TISSUE.labels.astype(np.uint16), "label image"),
}
ACCEPTED_IMAGES = {
    "dense": DENSE_IMAGE,
    "saturated": TISSUE.image.clip(None, np.quantile(TISSUE.image, 0.8)),
    "bright background": RNG.poisson(40 * SIGNAL + 1000),
    "debris on a bright background": RNG.poisson(np.where(IS_DEBRIS, 150, 300 * SIGNAL + 600)),
    "three counts": RNG.poisson(3 * SIGNAL),
    "at most one count": (RNG.random(SIGNAL.shape) < 0.4 * SIGNAL).astype(np.uint8),
    "noise": RNG.poisson(100, (300, 300)),
    "coarse noise": np.round(RNG.normal(3.3, 0.4, (300, 300))).astype(np.uint8),
    "half padding": np.pad(RNG.poisson(100, (150, 300)), ((150, 0), (0, 0))),
    "one small nucleus": draw_discs((400, 400), [(99, 99)], 9)[0],
    "no-data band": np.where(np.arange(320) < 90, np.finfo(np.float32).min, TISSUE.image).astype(np.float32),
    "NaN": np.where(np.arange(320) < 90, np.nan, SIGNAL),
}


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("name", REJECTED_IMAGES)
def test_image_without_bright_nuclei_is_rejected(tmp_path, name, suffix):
    pixels, expected_cause = REJECTED_IMAGES[name]
    Image.fromarray(pixels).save(tmp_path / f"a{suffix}")
    assert expected_cause in nuclens.inspect(tmp_path).failures["a"]


@pytest.mark.parametrize("name", ACCEPTED_IMAGES)
def test_unusual_fluorescence_is_accepted(tmp_path, name):
    assert nuclens.inspect(save_tiff(tmp_path / "a.tif", ACCEPTED_IMAGES[name])).failures == {}


@pytest.mark.parametrize("unsaturated_fraction", [0.3, 0.05])
@pytest.mark.parametrize(("scene", "diameter_px"), [("lymphoid", 12), ("lymphoid", 30), ("tumour", 20)])
def test_saturated_dense_tissue_is_accepted(scene, diameter_px, unsaturated_fraction):
    tissue = nuclens.simulate_tissue((256, 256), diameter_px=diameter_px, scene=scene, seed=diameter_px)
    pixels = tissue.image.clip(None, np.quantile(tissue.image[tissue.labels > 0], unsaturated_fraction))
    assert nuclens.inspect(pixels).failures == {}


def test_bright_field_channel_is_rejected_even_if_selected():
    stack = np.stack([TISSUE.image, REJECTED_IMAGES["inverted"][0]])
    with pytest.raises(nuclens.InputError, match=r"dark objects.*--no-check-content"):
        nuclens.segment(stack, channel=1)


def test_bright_field_slide_with_empty_center_is_rejected():
    slide = np.tile(REJECTED_IMAGES["inverted"][0], (6, 6))
    slide[500:1400, 500:1400] = 255
    assert "dark objects" in nuclens.inspect(slide).failures["image"]


def test_check_can_be_disabled(cli, tmp_path):
    path = save_tiff(tmp_path / "a.tif", REJECTED_IMAGES["inverted"][0])
    assert cli("inspect", path)[0] == 1
    assert cli("inspect", path, "--no-check-content")[0] == 0
    assert nuclens.segment(path, check_content=False, method="fiji-like").labels.shape == SIGNAL.shape


@pytest.mark.parametrize(
    ("offset_px", "is_rejected"), [((0, 0), False), ((1, 1), False), ((0, 5), True), ((-30, 40), True)]
)
@pytest.mark.parametrize("template", ["cyc00{}_reg001/1_00001_Z001_CH1", "Cyc{}_reg1/x_00001_Z001_CH1"])
def test_unregistered_raw_cycles_are_rejected(tmp_path, template, offset_px, is_rejected):
    save_tiff(tmp_path / f"{template.format(1)}.tif", TISSUE.image)
    save_tiff(tmp_path / f"{template.format(2)}.tif", np.roll(TISSUE.image, offset_px, (0, 1)))
    inspection = nuclens.inspect(tmp_path, channel=0)
    assert ["not registered" in message for message in inspection.failures.values()] == [True] * is_rejected


@pytest.mark.parametrize(
    ("pixel_size_um", "is_plausible"), [(6.45, False), (0.02, False), (0.5, True), (0.15, True), (2, True)]
)
def test_pixel_size_is_checked_against_nuclei(tmp_path, caplog, pixel_size_um, is_plausible):
    path = save_ome_tiff(tmp_path / "a.ome.tif", TISSUE.image, "YX", PhysicalSizeX=pixel_size_um)
    result = nuclens.measure(path, TISSUE.labels)
    assert result.image.pixel_size_um.value == (pixel_size_um if is_plausible else None)
    assert result.nuclei["diameter_um"].notna().all() == is_plausible
    assert ("treated as unknown" in caplog.text) != is_plausible


def test_implausible_pixel_size_is_in_no_output_of_run(tmp_path):
    path = save_ome_tiff(tmp_path / "a.ome.tif", TISSUE.image, "YX", PhysicalSizeX=6.45)
    for _ in range(2):  # The second call uses the cached labels.
        run = nuclens.segment(path, tmp_path / "run", method="fiji-like")
        assert run.record["inputs"][0]["pixel_size_um"]["value"] is None
        assert run.read_nuclei()["area_um2"].isna().all()
        (warning,) = run.record["warnings"]
        assert "treated as unknown" in warning["message"]
    with tifffile.TiffFile(run.folder.labels("a")) as tiff:
        assert "PhysicalSizeX" not in tiff.ome_metadata


@pytest.mark.parametrize("is_slide", [False, True])
def test_implausible_pixel_size_does_not_affect_labels(tmp_path, monkeypatch, is_slide):
    module_source = (
        "from scipy import ndimage\n"
        "def segment_image(image, pixel_size_um, diameter_px):\n"
        "    mask = ndimage.binary_erosion(image > 700, iterations=3 if pixel_size_um else 1)\n"
        "    return ndimage.label(mask)[0]\n"
        "def create_function():\n"
        "    return segment_image\n"
    )
    install_distribution(
        tmp_path, "scaled", module_source, "[nuclens.methods]\nscaled = scaled:create_function\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    if is_slide:
        monkeypatch.setattr("nuclens.io.temporary_arrays.MAX_FIELD_PIXELS", 1000)
    pixels, _ = draw_discs((100, 400), [(50, column) for column in range(40, 400, 60)], 24)
    for name, metadata in {"a": {"PhysicalSizeX": 6.45}, "b": {}, "c": {"PhysicalSizeX": 0.5}}.items():
        save_ome_tiff(tmp_path / f"in/{name}.ome.tif", pixels, "YX", **metadata)
    run = nuclens.segment(tmp_path / "in", tmp_path / "run", method="scaled")
    refuted, uncalibrated, calibrated = (tifffile.imread(run.folder.labels(name)) for name in "abc")
    np.testing.assert_array_equal(refuted, uncalibrated)
    assert np.count_nonzero(calibrated) < np.count_nonzero(uncalibrated)


def test_given_pixel_size_is_kept_with_warning(tmp_path):
    path = save_tiff(tmp_path / "a.tif", TISSUE.image)
    run = nuclens.segment(path, tmp_path / "run", method="fiji-like", pixel_size_um=6.45)
    assert run.images[0].pixel_size_um.value == 6.45
    assert "--pixel-size 6.45 would make the nuclei" in run.folder.report.read_text("utf-8")
