"""Plotting when each job of a replay waited and ran, and its throughput. Only this module needs matplotlib."""

from __future__ import annotations

import io
import warnings
from collections.abc import Sequence

from matplotlib.figure import Figure

from remote.batch.replay.outcome import JobOutcome, outcomes
from remote.batch.replay.replayer import ReplayedJob

_NAMED_ROWS = 50
"""With more rows than this, the bars get thinner and have no labels."""
_COLOURS = {"high": "#3b74e6", "low": "#0c8f82", "normal": "#7d3cc8"}
_WAITING, _UNFINISHED, _IN_TURNS = "waiting", "did not succeed", "requeued: ran and waited in turns"


def as_png(runs: Sequence[ReplayedJob]) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a letter is drawn as a box
        draw(runs).savefig(image, format="png", dpi=120)
    return image.getvalue()


def draw(runs: Sequence[ReplayedJob]) -> Figure:
    figure = Figure(figsize=(10, 1.6 + 0.3 * min(len(runs), _NAMED_ROWS)), layout="constrained")
    timeline, speeds = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    fared = outcomes(runs)
    spans: dict[tuple[str, str], list[tuple[int, float, float]]] = {}
    for row, (run, outcome) in enumerate(zip(runs, fared, strict=True)):
        for label, colour, start_s, end_s in _spans(run, outcome):
            spans.setdefault((label, colour), []).append((row, end_s - start_s, start_s))
    for (label, colour), bars in spans.items():
        rows, widths, lefts = zip(*bars, strict=True)
        style = {"hatch": "////", "edgecolor": "white", "linewidth": 0} if label.endswith(_IN_TURNS) else {}
        timeline.barh(rows, widths, 0.7, lefts, color=colour, label=label, **style)
    rates = [outcome.iterations_per_s or 0 for outcome in fared]
    drawn = speeds.barh(range(len(runs)), rates, 0.7, color=[_COLOURS[run.job.priority] for run in runs])
    if len(runs) <= _NAMED_ROWS:
        names = [f"{run.job.title[:30]} ({run.job.row.cells['priority']})" for run in runs]
        timeline.set_yticks(range(len(runs)), names, parse_math=False)
        words = [f"{rate:g}" if rate else outcome.state for rate, outcome in zip(rates, fared, strict=True)]
        speeds.bar_label(drawn, words, padding=3, fontsize="small")
    else:
        timeline.set_ylabel("Jobs, in the order of submission")
    timeline.set(xlabel="Seconds from the start", xlim=(0, None), ylim=(len(runs) - 0.5, -0.5))
    speeds.set(xlabel="Iterations a second", xlim=(0, 1.35 * max(rates) or 1))
    for axes in (timeline, speeds):
        axes.spines[["top", "right"]].set_visible(False)
    if spans:
        figure.legend(loc="outside upper center", ncols=len(spans), frameon=False, fontsize="small")
    return figure


def _spans(run: ReplayedJob, outcome: JobOutcome) -> list[tuple[str, str, float, float]]:
    """Return each bar's label, colour, start and end. The master keeps only the attempts' sum, so they make one bar."""
    submitted_s, started_s, ended_s = outcome.submitted_s, outcome.started_s, outcome.ended_s
    if submitted_s is None or ended_s is None:
        return []
    waiting = _WAITING, "#d3d8e0", submitted_s, ended_s if started_s is None else started_s
    if started_s is None:
        return [waiting]
    if outcome.state != "succeeded":
        return [waiting, (_UNFINISHED, "#c02626", started_s, ended_s)]
    priority = run.job.priority
    label = priority if outcome.attempts == 1 else f"{priority}, {_IN_TURNS}"
    return [waiting, (label, _COLOURS[priority], started_s, ended_s)]
