"""Measure how often each statistical test reports a shift in simulated studies of radial positions.

python benchmarks/verdicts.py [STUDIES]
"""

import cyclopts
import numpy as np

from nuclens.gene_position.comparison import POOLED_TEST_ALPHA, Verdict, compare_positions
from nuclens.simulation.fish import simulate_positions

DESIGNS = {
    "No shift": {},
    "No shift, deviation 0.06": {"patient_std": 0.06},
    "No shift, 5 tumours that vary three times as much against 12": {
        "patient_counts": (12, 5),
        "tumor_std_factor": 3,
    },
    "Shift of 0.08": {"shift": 0.08},
}


def main(studies: int = 1000):
    print(
        "| 8 patients against 8, deviation 0.03, 100 nuclei each | Groups "
        "| Pooled test | Single patients | Pooled test |"
    )
    print("|---" * 5 + "|")
    for design_name, design in DESIGNS.items():
        detection_rates = []
        for seed in range(studies):
            comparison_table = compare_positions(
                *simulate_positions(seed=seed, **design), "normal", ["gene"]
            ).query("group == 'tumour'")
            detections = comparison_table.assign(
                repositioned=comparison_table["verdict"] == Verdict.REPOSITIONED,
                pooled=comparison_table["p_pooled_ks"] < POOLED_TEST_ALPHA,
            )
            detection_rates.append(
                detections.groupby("level")[["repositioned", "pooled"]].mean().to_numpy().ravel()
            )
        standard_errors = np.std(detection_rates, axis=0) / np.sqrt(studies)
        table_cells = [
            f"{mean_rate:.3f} ± {standard_error:.3f}"
            for mean_rate, standard_error in zip(
                np.mean(detection_rates, axis=0), standard_errors, strict=True
            )
        ]
        print(f"| {design_name} | {' | '.join(table_cells)} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
