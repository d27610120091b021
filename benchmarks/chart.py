"""Draws the results of `benchmarks.models`."""

from typing import Any

import matplotlib
from matplotlib.figure import Figure

_COLOURS = {
    "bridge": "#1f5fbf",
    "torchax": "#e08a1e",
    "torch.compile": "#8a8a8a",
    "onnxruntime": "#3f9b6b",
}


def draw(results: dict[str, Any], path: str) -> None:
    """One group of bars for each workload: each engine's speed as a multiple of eager's."""
    engines = [name for name in next(iter(results.values()))["engines"] if name != "eager"]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(engines)
    for position, engine in enumerate(engines):
        reports = [result["engines"] for result in results.values()]
        ratios = [
            r["eager"]["steady_ms"] / r[engine].get("steady_ms", float("inf")) for r in reports
        ]
        places = [
            group + (position - (len(engines) - 1) / 2) * width for group in range(len(ratios))
        ]
        axes.bar(places, ratios, width, label=engine, color=_COLOURS.get(engine))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results), rotation=25, ha="right", parse_math=False)
    axes.set_ylabel("speed (eager PyTorch = 1)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(engines), frameon=False, loc="outside upper center")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path)
