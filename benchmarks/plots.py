"""Draws the results of the study `frontier` or `shares`, or else of `curves`.

python -m benchmarks.plots RESULTS IMAGE
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.rows import FAISS, ROWS

COLOURS = {"torchpq": "tab:red", FAISS: "tab:gray"}
TICKS = 0.8, 0.9, 0.95, 0.98, 0.99, 0.995


def hardware(machine: dict, threads: int) -> str:
    return machine["gpu"] or f"{machine['cpu']}, {threads} thread{'s' * (threads > 1)}"


def draw_frontier(report: dict, curves: list[dict]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for curve in curves:
        points = list(curve["points"].values())
        first = points[0]
        axes.plot(
            [point["recall"] for point in points],
            [point["queries"] / point["ms"] * 1e3 for point in points],
            "o-" if curve["ours"] else "x--",
            markersize=4,
            label=f"{'torchpq ' * curve['ours']}{first['index']}\n"
            f"{first['bytes_per_vector']:,.0f} bytes, built in {first['build_seconds']:.2f} s",
        )
    axes.set(xscale="logit", yscale="log", xlabel="recall@10", ylabel="queries per second")
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    work = f"{curves[0]['rows']:,} text embeddings, {first['queries']:,} queries a call"
    figure.suptitle(f"{work}, on {hardware(report['machine'], 1)}", fontsize=11)
    return figure


def draw_curves(report: dict) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_recall, by_batch = figure.subplots(1, 2)
    machine, results = report["machine"], report["results"]
    for name, colour in COLOURS.items():
        if f"{name} by nprobe" in results:
            points = results[f"{name} by nprobe"]["points"].values()
            rates = [point["queries"] / point["ms"] * 1e3 for point in points]
            style = {"marker": ".", "color": colour, "label": name}
            by_recall.plot([point["recall"] for point in points], rates, **style)
            points = results[f"{name} by batch"]["points"].values()
            by_batch.plot([p["queries"] for p in points], [p["ms"] for p in points], **style)
    if machine["gpu"]:
        recorded = {ROWS[n].arguments[2]: ROWS[n].recorded_ms[FAISS] for n in ("S4", "S3", "S1")}
        style = {"color": COLOURS[FAISS], "label": "Faiss (recorded on an H100)"}
        by_recall.scatter(ROWS["S1"].recorded_recall, 10_000 / recorded[10_000] * 1e3, **style)
        by_batch.scatter(list(recorded), list(recorded.values()), **style)

    by_recall.set(xlabel="recall@10, nprobe 1 to 128", ylabel="queries per second", yscale="log")
    by_batch.set(xlabel="queries in a call, nprobe 32", ylabel="ms", xscale="log", yscale="log")
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.legend()
    where = hardware(machine, machine["threads"])
    figure.suptitle(f"One million SIFT descriptors, IVF1024,PQ32, on {where}", fontsize=11)
    return figure


def draw_shares(report: dict, curves: dict[str, dict]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    first, machine = next(iter(curves.values())), report["machine"]
    for axes, key in zip(figure.subplots(1, 2), ("ms", "recall"), strict=True):
        for name, curve in curves.items():
            percents = [100 * float(share) for share in curve["points"]]
            values = [point[key] for point in curve["points"].values()]
            style = "x--" if FAISS in name else "o-"
            axes.plot(percents, values, style, markersize=4, label=name.removeprefix("shares "))
        axes.axhline(first["unfiltered"][key], color="gray", ls=":", label="torchpq, no filter")
        axes.set(xscale="log", xlabel="rows that pass")
        axes.xaxis.set_major_formatter("{x:g}%")
        axes.invert_xaxis()
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="ms", ylim=(0, None))
    figure.axes[1].set(ylabel="recall@10 among them", ylim=(0, 1.02))
    figure.axes[1].legend()
    figure.suptitle(f"{first['work']}, on {hardware(machine, machine['threads'])}", fontsize=11)
    return figure


def draw(report: dict) -> Figure:
    results = report["results"].items()
    if shares := {name: curve for name, curve in results if name.startswith("shares ")}:
        return draw_shares(report, shares)
    curves = [
        curve for name, curve in results if name.startswith("frontier") and curve.get("points")
    ]
    return draw_frontier(report, curves) if curves else draw_curves(report)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], dpi=110)
