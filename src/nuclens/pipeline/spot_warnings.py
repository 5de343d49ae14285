"""Describe the conditions of a run that bear on its spot counts and positions."""

from collections.abc import Iterator

import pandas as pd

from nuclens.runs.run import Run

_MIN_COINCIDENT_FRACTION = 0.2
_MIN_ESTIMATED_FRACTION = 0.1
_MIN_SATURATED_FRACTION = 0.2
_MIN_MASKED_FRACTION = 0.05
_MIN_PLANTED_RECOVERY = 0.75
_MIN_CHECKED_NUCLEI = 10
_MIN_EXTERIOR_FRACTION = 0.5
_MIN_IMPORTED_SNR = 2
_MIN_UNASSIGNED_FRACTION = 0.5
_MIN_REPORTED_CROSSTALK = 0.1


def list_spot_warnings(run: Run, signals: pd.DataFrame, calibrations: pd.DataFrame | None) -> Iterator[str]:
    """Yield the warnings of `fish`, from the content of signals.csv and calibration.csv."""
    for image_id, message in run.spot_failures.items():
        yield f"{image_id} has no spots, and is excluded from all FISH results: {message}"
    if calibrations is None:
        yield (
            "These spots are from an earlier version of nuclens, which did not remove cross-talk, count "
            "clusters or check for technical differences between samples. Run `nuclens fish` again."
        )
        return
    for probe in run.manifest.probes:
        samples = signals[signals["probe"] == probe.name].set_index("sample")
        images = calibrations[calibrations["probe"] == probe.name].set_index("image")
        has_enough_nuclei = samples["n_nuclei"] >= _MIN_CHECKED_NUCLEI
        for is_affected, problem in [
            (
                images["has_unknown_unit"],
                "most signals look like clusters, and too few single spots give the intensity of one copy. "
                "The copy numbers and ratios are therefore empty, and only lower bounds are given. Pass "
                "--spot-sigma and --spot-intensity from calibration.csv of a control with the same exposure",
            ),
            (
                images["imported_snr"] < _MIN_IMPORTED_SNR,
                "most imported spots do not lie on a signal of that channel. Check the channel, and that "
                "the table's coordinates are pixels in the right order",
            ),
            (
                images["imported_share_outside"] > _MIN_UNASSIGNED_FRACTION,
                "most imported spots are outside the nuclei, and are not counted",
            ),
            (
                images.filter(like="crosstalk_from_").max(axis=1) > _MIN_REPORTED_CROSSTALK,
                "another dye shows in its channel, and was subtracted. See calibration.csv",
            ),
            (
                samples["share_coincident"] > _MIN_COINCIDENT_FRACTION,
                "many spots coincide with those of every other probe. They are counted. Unless the "
                "probes are neighbours, they are autofluorescence or one dye, and the counts and ratios "
                "are wrong",
            ),
            (
                samples["share_estimated"] > _MIN_ESTIMATED_FRACTION,
                "many copies are in clusters, so the copy number is estimated from their intensity",
            ),
            (
                (samples["share_estimated"] > _MIN_ESTIMATED_FRACTION)
                & (samples["probe_saturation"] > _MIN_SATURATED_FRACTION),
                "clusters are saturated, so their copy numbers are uncertain. Use a shorter exposure",
            ),
            (
                (samples["masked_fraction"] > _MIN_MASKED_FRACTION)
                | ((samples["masked_fraction"] > 0) & samples["mean_copies"].isna()),
                "the nuclear stain bleeds into its channel and is saturated, so spots on the saturated areas "
                "are ignored, and the copy numbers are lower bounds. Use a shorter exposure",
            ),
            (
                has_enough_nuclei & (samples["planted_recovery"] < _MIN_PLANTED_RECOVERY),
                f"under {_MIN_PLANTED_RECOVERY:.0%} of the planted test spots were found, so the copy "
                "numbers are probably too low",
            ),
            (
                has_enough_nuclei
                & (samples["exterior_spots"] > _MIN_EXTERIOR_FRACTION * samples["min_mean_copies"]),
                "spots as bright as the signals are common outside the nuclei, so some of the counted spots "
                "may be non-specific",
            ),
        ]:
            if len(names := is_affected.index[is_affected]):
                location = names[0] if len(names) == 1 else f"{len(names)} {names.name}s, such as {names[0]}"
                yield f"{probe.name}, in {location}: {problem}."
