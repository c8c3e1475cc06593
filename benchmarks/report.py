"""Prints saved results as Markdown tables. Where files share a row, the last file's is shown."""

import argparse
import json
from pathlib import Path

RATIOS = ("Speed-up", "Goal")


def verdict(ratio, goal):
    return {"Speed-up": ratio, "Goal": goal, "Met": ratio and goal and ratio >= goal}


def _shown(column, cell):
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return "yes" if cell else "**no**"
    if column in RATIOS:
        return f"{cell:.2f}x"
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell >= 100 else f"{cell:.3g}"
    return str(cell)


def _joined(cells):
    return "| " + " | ".join(cells) + " |"


def heading(title, columns):
    return f"\n{title}\n\n{_joined(columns)}\n{_joined(['---'] * len(columns))}"


def line(cells, columns):
    return _joined(_shown(column, cells.get(column)) for column in columns)


def notes(rows):
    """Why an engine has no time. The end of a long message is the part that names the cause."""
    texts = [note for row in rows for note in row["notes"]]
    cut = [text if len(text) < 250 else f"{text[:50]} ... {text[-190:]}" for text in texts]
    return "".join(f"\n- {text}" for text in cut)


def name_of(row):
    return next(iter(row["cells"].values()))


def merged(paths):
    tables = {}
    for path in paths:
        for title, rows in json.loads(path.read_text()).items():
            tables.setdefault(title, {}).update({name_of(row): row for row in rows})
    return {title: list(rows.values()) for title, rows in tables.items()}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "results", nargs="+", type=Path, help="JSON files of `python -m benchmarks`"
    )
    parser.add_argument("--output", type=Path, help="write the merged results here")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups in this SVG file")
    options = parser.parse_args()
    tables = merged(options.results)
    for title, rows in tables.items():
        widest_first = sorted((row["cells"] for row in rows), key=len, reverse=True)
        columns = dict.fromkeys(column for cells in widest_first for column in cells)
        print(heading(title, columns), *[line(row["cells"], columns) for row in rows], sep="\n")
        if text := notes(rows):
            print(text)
    if options.output:
        options.output.write_text(json.dumps(tables, indent=1))
    if options.chart:
        from benchmarks.chart import draw

        draw(tables, options.chart)


if __name__ == "__main__":
    main()
