"""Draws the chart of a benchmark run.

python -m torch_ep bench --only forward training --json results.json
python docs/draw_benchmark.py results.json docs/benchmark.svg
"""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

PANELS = {"forward": "Forward", "training": "Forward + backward"}
COLOURS = {"stock eager": "#c4c9d1", "stock compiled": "#7d8694", "SonicMoE": "#4c78a8", "torch_ep": "#e4572e"}
WIDTH, LEFT, LONGEST_BAR, BAR = 720, 170, 420, 14


def speeds(row: dict[str, Any]) -> dict[str, float]:
    return {who: row["stock compiled ms"] / row[f"{who} ms"] for who in COLOURS if f"{who} ms" in row}


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, who: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 2}" fill="{COLOURS[who]}"/>'


def draw(report: dict[str, Any]) -> str:
    panels = {title: report["sections"][name] for name, title in PANELS.items() if report["sections"].get(name)}
    every_row = [row for rows in panels.values() for row in rows]
    if not every_row or not all("stock compiled ms" in row for row in every_row):
        raise SystemExit(f"the chart needs a run of {' or '.join(PANELS)} with stock-compiled among the contenders")
    scale = LONGEST_BAR / max(max(speeds(row).values()) for row in every_row)
    parts = [
        text(16, 26, "Speed of one MoE layer, as a multiple of stock compiled", 'font-size="16" font-weight="bold"'),
        text(16, 46, f"{report['gpu']}, torch {report['torch']}, bfloat16, one rank, sustained. Longer is faster."),
    ]
    for index, who in enumerate(who for who in COLOURS if any(who in speeds(row) for row in every_row)):
        parts += [bar(LEFT + 130 * index, 62, BAR, who), text(LEFT + 130 * index + 20, 72, who)]
    y = 86
    for title, rows in panels.items():
        parts.append(text(16, y + 14, title, 'font-size="14" font-weight="bold"'))
        y += 26
        for row in rows:
            parts.append(text(LEFT - 10, y + len(speeds(row)) * BAR / 2 + 3, row["shape"], 'text-anchor="end"'))
            for who, speed in speeds(row).items():
                width = scale * speed
                label = f"{speed:.2f} ({row[f'{who} ms']:#.3g} ms)"
                parts += [bar(LEFT, y, width, who), text(LEFT + width + 6, y + 10, label, 'font-size="11"')]
                y += BAR
            y += 10
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" '
            'font-family="sans-serif" font-size="12" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#ffffff"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    args.chart.write_text(draw(json.loads(args.results.read_text())))
