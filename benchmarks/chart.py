"""The speed-ups as bars that grow from parity, so that a loss is as long as the equal win."""

import math

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

COLOURS = {"goal met": "#0072b2", "ahead, short of the goal": "#9ecae1", "slower": "#d55e00"}
GOAL = {"color": "black", "marker": "|", "markersize": 11, "linestyle": ""}
COLUMNS = 2


def _colour(row):
    met, short, slower = COLOURS.values()
    return slower if row["Speed-up"] < 1 else short if row["Met"] is False else met


def _panel(axes, title, rows):
    for place, row in enumerate(rows):
        ratio, goal = row["Speed-up"], row["Goal"]
        if ratio:
            axes.barh(place, ratio - 1, 0.65, left=1, color=_colour(row))
        if goal:
            axes.plot(goal, place, **GOAL)
        text, end = f"{ratio:.2f}x" if ratio else row["onnxgrad"], max(ratio or 1, goal or 1, 1)
        axes.annotate(text, (end, place), (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["Workload"] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_title(title.replace(", ms", ""), loc="left", fontsize=10)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False, labelbottom=True)


def draw(tables, path):
    """One panel for each table that races the workloads."""
    cells = {title: [row["cells"] for row in rows] for title, rows in tables.items()}
    panels = {
        title: raced
        for title, rows in cells.items()
        if "Of peak, %" in rows[0]
        and (raced := [x for x in rows if x["Speed-up"] or isinstance(x["onnxgrad"], str)])
    }
    ratios = [x[key] for rows in panels.values() for x in rows for key in ("Speed-up", "Goal")]
    if not any(ratios):
        raise SystemExit("these results have no speed-up over a peer to draw")
    low = math.floor(math.log2(min(0.5, *filter(None, ratios))))
    high = math.ceil(math.log2(1.4 * max(filter(None, ratios))))
    lines = math.ceil(len(panels) / COLUMNS)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((9, 0.5 + 1.9 * lines), layout="constrained")
        for number, (title, rows) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(lines, COLUMNS, number)
            axes.set_xscale("log", base=2)
            ticks = [2.0**power for power in range(low, high + 1)]
            axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
            axes.set_xlim(ticks[0], ticks[-1])
            _panel(axes, title, rows)
        keys = [Patch(color=colour, label=label) for label, colour in COLOURS.items()]
        figure.legend(
            handles=[*keys, Line2D([], [], label="goal", **GOAL)],
            title="Speed-up over the fastest peer",
            loc="outside upper center",
            ncols=4,
            frameon=False,
        )
        figure.savefig(path, metadata={"Date": None})
