"""Draw docs/speed.svg from the rows of docs/performance.md whose workload is in bold."""

import re
from pathlib import Path

from matplotlib import pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"

rows = re.findall(r"^\| \*\*(.+?)\*\*.*?\| (.+?) \|.*\| ([\d.]+) \| `", (DOCS / "performance.md").read_text(), re.M)
plt.rcParams["svg.hashsalt"] = "feedline"
figure, axes = plt.subplots(figsize=(8, 0.36 * len(rows) + 0.7), layout="constrained")
names = [f"{workload}, against {peer}".replace("`", "") for workload, peer, _ in rows]
bars = axes.barh(names, [float(ratio) for *_, ratio in rows], 0.65, color="#2b6cb0")
axes.bar_label(bars, [f"{ratio}x" for *_, ratio in rows], padding=3)
axes.axvline(1, color="#1a202c", linewidth=0.8)
axes.set(xlabel="Times as fast as the best peer")
axes.margins(x=0.1)
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
