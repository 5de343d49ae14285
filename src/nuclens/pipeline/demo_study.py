"""Write the simulated FISH study of `demo`, with its ground truth."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.core.errors import UsageError
from nuclens.io.label_images import write_labels
from nuclens.io.output_layout import CHECKSUMS_FILE, RUN_FILE
from nuclens.io.outputs import OutputDirectory
from nuclens.io.tables import write_csv
from nuclens.io.writers.ome_tiff import write_ome_tiff
from nuclens.simulation.fish import simulate_study

_PIXEL_SIZE_UM = 0.22


def write_demo_study(run_directory: Path, shifts: Mapping[str, float]) -> Path:
    """Write `images`, `truth` and `samples.csv` to `simulated` within `run_directory`, and return that path.

    `shifts` holds the change in mean cedt of each gene in the simulated tumours.

    Raises
    ------
    UsageError
        If `run_directory` contains files that are not from an earlier demo.
    """
    study_directory = run_directory / "simulated"
    is_demo = (study_directory / CHECKSUMS_FILE).exists() or (
        study_directory.is_dir() and (run_directory / RUN_FILE).exists()
    )
    if run_directory.is_file() or (not is_demo and any(path.is_file() for path in run_directory.rglob("*"))):
        raise UsageError(f"{run_directory} is in use for something else. Pass a new directory to -o.")
    with OutputDirectory(study_directory).replace_files() as staging_directory:
        _write_files(staging_directory, shifts)
    return study_directory


def _write_files(directory: Path, shifts: Mapping[str, float]) -> None:
    sheet_rows = []
    spot_tables = []
    for patient in simulate_study(shifts):
        image_id = f"simulated_{patient.name}"
        probe_stacks = [probe.stack for probe in patient.probes.values()]
        channels = np.stack(np.broadcast_arrays(patient.tissue.image, patient.marker, *probe_stacks))
        channel_names = ["DAPI", "Ki67", *patient.probes]
        write_ome_tiff(directory / "images" / f"{image_id}.ome.tif", channels, channel_names, _PIXEL_SIZE_UM)
        labels = patient.tissue.labels
        write_labels(directory / "truth" / f"{image_id}.ome.tif", labels, int(labels.max()), _PIXEL_SIZE_UM)
        sheet_rows.append({"image": image_id, "patient": patient.name, "group": patient.group})
        spot_tables += [
            probe.spots.assign(image=image_id, probe=gene) for gene, probe in patient.probes.items()
        ]
    write_csv(directory / "samples.csv", list(sheet_rows[0]), [pd.DataFrame(sheet_rows)])
    write_csv(
        directory / "true_spots.csv", ["image", "label", "probe", "x_px", "y_px", "z", "cedt"], spot_tables
    )
