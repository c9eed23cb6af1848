"""Rows as a table and as a chart."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil


def hardware():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    found = []
    for name in ("pyzmq", "numpy", "ray", "torchmonarch", "xoscar", "distributed"):
        try:
            found.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            continue
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"{cores} cores of {model}, {memory:.0f} GiB, Python {platform.python_version()}; {', '.join(found)}"


def _number(value):
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(rows):
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    lines = [["Work", "Unit", *names, "Ratio", "Target"], ["---"] * (len(names) + 4)]
    for row in rows:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}x" if row.ratio < 10 else f"{row.ratio:.0f}x"
        target = row.target + (" **missed**" if row.ok is False else "")
        lines.append([row.work, row.unit, *(_number(row.values.get(name)) for name in names), ratio, target])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.ratio and row.target]
    figure = Figure(figsize=(8, 0.36 * len(rows) + 1.1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if row.ok else "#c05621" for row in rows]
    axes.barh([row.work for row in rows], [row.ratio - 1 for row in rows], left=1, height=0.6, color=colours)
    targets = [float(row.target.rstrip("x")) for row in rows]
    axes.scatter(targets, range(len(rows)), marker="|", s=260, color="black", label="target", zorder=3)
    for position, (row, target) in enumerate(zip(rows, targets, strict=True)):
        axes.text(max(row.ratio, target) * 1.06, position, f"{row.ratio:.1f}x", va="center")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set(xscale="log", xlabel="times better than the best peer")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlim(min(1, *(row.ratio * 0.9 for row in rows)), max(*targets, *(row.ratio for row in rows)) * 1.7)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=110)
