"""Writes results into docs/performance.md, between its two markers."""

import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[2] / "docs"
PEERS = ("llama.cpp", "vLLM", "transformers")


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 or isinstance(value, int) else f"{value:.1f}"


def _row(label: str, name: str, cells: dict[str, Any]) -> str:
    peers, ratio = cells.get("peers", {}), ""
    if "plain" in cells:
        ratio = f"{cells['ours'] / cells['plain']:.2f} × plain"  # noqa: RUF001
    elif "held" in cells:
        ratio = f"{cells['ours'] - cells['held']:.0f} over weights and KV"
    elif peers and "ceiling" in cells:
        ratio = f"{cells['ours'] / max(peers.values()):.2f} × best peer"  # noqa: RUF001
    share = f"{cells['ours'] / cells['ceiling']:.0%}" if "ceiling" in cells else ""
    figures = map(_figure, [cells["ours"], *map(peers.get, PEERS)])
    return "| " + " | ".join([label, name, *figures, ratio, share]) + " |"


def markdown(results: dict[str, Any]) -> str:
    lines = [
        f"| model | | Lockstep | {' | '.join(PEERS)} | ratio | of the ceiling |",
        "|---" * 8 + "|",
    ]
    notes = []
    for label, result in results.items():
        rows = result["rows"]
        lines += [_row("" if at else label, *row) for at, row in enumerate(rows.items())]
        notes.append(
            f"- **{label}**: `{result['command']}`. {result['machine']}. {result['versions']}."
        )
        for name, cells in rows.items():
            if settings := cells.get("settings"):
                notes.append(f"  - {name}: " + "; ".join(f"{k} {v}" for k, v in settings.items()))
    return "\n".join([*lines, "", *notes])


def _chart(results: dict[str, Any], path: Path) -> None:
    plot = import_module("matplotlib.pyplot")
    plot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lockstep"})
    panels = [
        (f"{label}\n{name}, tokens/s", {"Lockstep": cells["ours"], **cells["peers"]})
        for label, result in results.items()
        for name, cells in result["rows"].items()
        if cells.get("settings")
    ]
    if not panels:
        return
    rows = -(-len(panels) // 3)
    figure, grid = plot.subplots(rows, 3, figsize=(10, 2.2 * rows), layout="constrained")
    for axes, (title, rates) in zip(grid.flat, panels, strict=False):
        colours = ["#2563eb"] + ["#9ca3af"] * (len(rates) - 1)
        axes.bar_label(axes.barh(list(rates), rates.values(), color=colours), fmt="%.0f", padding=3)
        axes.set_title(title, size=10)
        axes.set(xticks=[], xmargin=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(label: str, result: dict[str, Any]) -> None:
    kept, page = DOCS / "performance.json", DOCS / "performance.md"
    results = (json.loads(kept.read_text()) if kept.exists() else {}) | {label: result}
    kept.write_text(json.dumps(results, indent=1) + "\n")
    _chart(results, DOCS / "performance.svg")
    between = r"(?<=<!-- scripts/bench -->\n).*(?=<!-- end -->)"
    page.write_text(
        re.sub(between, lambda _: markdown(results) + "\n", page.read_text(), flags=re.S)
    )
