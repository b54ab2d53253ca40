"""Draws a run of compare.py."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

COLOURS = ("#0b7285", "#adb5bd", "#868e96", "#495057", "#ced4da")


def draw(times: dict[str, dict[str, float]], path: Path) -> None:
    """`times` has each workload's milliseconds under each engine, with millstream first."""
    engines = list(next(iter(times.values())))
    width = 0.8 / len(engines)
    # Text stays text, and ids do not change from run to run.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "millstream"})
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    for position, engine in enumerate(engines):
        speeds = [row["millstream"] / row[engine] for row in times.values()]
        places = np.arange(len(times)) + width * (position + 0.5) - 0.4
        bars = axes.bar(places, speeds, width, label=engine, color=COLOURS[position % len(COLOURS)])
        labels = [f"{row[engine]:.{int(row[engine] < 100)}f}" for row in times.values()]
        axes.bar_label(bars, labels, fontsize=7)
    axes.set_xticks(range(len(times)), list(times))
    axes.set_ylabel("Speed, as a share of millstream's\n(labels: ms a step)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
