"""Draws the downtimes that `recovery.py --json` has written: chart.py FIGURES.json PICTURE.svg"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot

faults = json.loads(Path(sys.argv[1]).read_text())
pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
figure, panels = pyplot.subplots(
    1, len(faults), figsize=(4 + 2.2 * len(faults), 3.4), sharey=True, layout="constrained", squeeze=False
)
for panel, (fault, runs) in zip(panels[0], faults.items(), strict=True):
    medians = [statistics.median(seconds) for seconds in runs.values()]
    bars = panel.barh(list(runs), medians, color=["#1a7f37" if name == "rankguard" else "#9aa4ae" for name in runs])
    panel.bar_label(bars, [f"{median:.{2 if median < 2 else 1}f} s" for median in medians], padding=3)
    panel.set(xlim=(0, 1.25 * max(medians)), xticks=[])
    panel.set_title(fault, loc="left", fontsize="medium", fontweight="bold")
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
panels[0][0].invert_yaxis()
figure.suptitle("Until every rank has finished the interrupted step (4 ranks, 2 cores)", fontsize="medium")
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
