"""Writers of the directory layouts of instruments, from arrays of shape (sites, channels, planes, Y, X)."""

import re
import uuid
from dataclasses import dataclass

import numpy as np
from helpers import save_tiff

import nuclens
from nuclens.core.windows import get_full_window
from nuclens.images.discovery import discover_images
from nuclens.images.image import ReadOptions

MARKERS = ("DAPI", "CD3", "Ki67")


@dataclass(frozen=True)
class Layout:
    """A path template, in which `{x:03}` is a number that may lose its padding and `_` is any separator."""

    template: str
    nuclear_channel: str | None = None
    has_planes: bool = True


LAYOUTS = {
    "ImageXpress": Layout("ZStep_{z}/plate_B02_s{s}_w{c}{guid}", "w1"),
    "ImageXpress export": Layout("TimePoint_1/ZStep_{z}/plate_B02_s{s}_w{c}", "w1"),
    "Harmony": Layout("Images/r02c02f{s:02}p{z:02}-ch{c}sk1fk1fl1", "ch1"),
    "Harmony 7": Layout("images/r02c02/r02c02f{s:02}p{z:02}-ch{c:02}t01", "ch1"),
    "Columbus": Layout("002003-{s}-001{z:0>3}{c:0>3}", "ch1"),
    "Yokogawa": Layout("plate_B02_T0001F{s:03}L01A{c:02}Z{z:02}C{c:02}", "C01"),
    "Yokogawa CQ1": Layout("W0014F{s:04}T0001Z{z:03}C{c}", "C1"),
    "IN Cell": Layout("B - 02(fld {s} wv {laser} - {marker} z {z})"),
    "CODEX": Layout("reg{s:03}/reg{s:03}_cyc{c:03}_ch{c:03}_{marker}", has_planes=False),
    "CODEX tiles": Layout("reg001_X{s:02}_Y01_t{c:03}_z{z:03}_c001", "channel_0"),
    "raw CODEX": Layout("cyc{c:03}_reg001/1_{s:05}_Z{z:03}_CH1", "channel_0"),
    "Cell DIVE": Layout("S1_{c}.0.4_R{s:03}_{dye}_{marker}_FINAL_F", has_planes=False),
    "MACSima": Layout("C-{c:03}_S-000_S_{dye}_R-01_W-B-1_ROI-{s:02}_A-{marker}_C-REA{c}", has_planes=False),
    "raw MACSima": Layout(
        "{c}_Cycle{c}/CYC-{c:03}_SCN-002_ST-S_R-01_W-B01_ROI-001_F-{s:03}_A-{marker}_C-_D-{dye}_EXP-{c}7.5",
        has_planes=False,
    ),
    "MACSima 0": Layout("{c:03}_S_R-01_W-B-1_ROI-{s:02}_A-{marker}_C-REA{c}", has_planes=False),
    "raw MACSima 0": Layout(
        "{c:03}_AntigenCycle/{c:03}_AntigenCycle_{marker}_V0_{dye}_16bit"
        "_M-20x-S Fluor_B-1_R-2_W-2_G-1_F-{s}_E-{c}6.0",
        has_planes=False,
    ),
    "MCD Viewer": Layout("ROI{s:03}/{isotope}_{marker}", has_planes=False),
    "histoCAT": Layout("ROI{s:03}/{marker}_{reversed_isotope}", has_planes=False),
    "MIBI": Layout("fov-{s}-scan-1/{marker}", has_planes=False),
    "marker directory": Layout("fov{s:02}/{marker}", has_planes=False),
    "stain suffix": Layout("field{s:02}_z{z:02}_{marker}"),
    "channel numbers": Layout("field{s:02}_z{z:02}_ch{c:02}", "ch1"),
    "channel directories": Layout("{marker}/field{s:02}_z{z:02}"),
    "plane directories": Layout("plane{z:02}/field{s:02}_{marker}"),
    "wavelengths": Layout("field{s:02}_{laser}", "405", has_planes=False),
}


def format_paths(layout, shape, rng, *, separator="_", change_case=str, is_padded=True):
    """Return the relative path without extension for each (site, channel, plane) index of `shape`."""
    template = layout.template if is_padded else re.sub(r":0\d", "", layout.template)
    paths = {}
    for site, channel, plane in np.ndindex(shape):
        path = template.format(
            s=site + 1,
            c=channel + 1,
            z=plane + 1,
            guid=str(uuid.UUID(bytes=rng.bytes(16))).upper(),
            marker=MARKERS[channel],
            dye=("DAPI", "Cy3", "Cy5")[channel],
            laser=(405, 488, 561)[channel],
            isotope=("191Ir", "170Er", "168Er")[channel],
            reversed_isotope=("Ir191", "Er170", "Er168")[channel],
        )
        paths[site, channel, plane] = change_case(path.replace("_", separator))
    return paths


def write_layout(directory, layout, pixels, rng, **spelling):
    """Write `pixels` in `layout`, and return the paths by (site, channel, plane) index."""
    names = format_paths(layout, pixels.shape[:3], rng, **spelling)
    return {index: save_tiff(directory / f"{name}.tif", pixels[index]) for index, name in names.items()}


def read_images(source, **options):
    """Return the `ImageInfo` and the pixels of shape (C, Y, X) of each image in `source`."""
    images = []
    for image_source in discover_images(
        source if isinstance(source, list) else [source], ReadOptions(**options)
    ):
        with image_source.open_image() as image:
            window = get_full_window(image.info.shape)
            images.append((image.info, np.stack([channel[window] for channel in image.channels])))
    return images


def inspect_names(directory, names, **options):
    """Write a blank TIFF file for each of `names`, and inspect `directory`."""
    for name in names:
        save_tiff(directory / f"{name}.tif", np.zeros((8, 9), np.uint8))
    return nuclens.inspect(directory, **options)
