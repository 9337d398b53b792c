"""Runs one row and reports it."""

from argparse import Namespace
from typing import Any

from benchmarks import failures, measure
from benchmarks.contenders import format_point
from benchmarks.rows import COMPILED, Row

RECALL_MARGIN = 0.005
MISSES = "MISSED", "RECALL", "LIMIT"
HEADER = (
    f"{'row':5} {'ms':>9} {'recall':>6} {'ratio':>6} {'ceiling':>7} {'MiB':>6}  {'target':8} "
    "peers in ms (* recorded on an H100)"
)


def run_row(row: Row, options: Namespace) -> dict[str, Any]:
    trial, device = row.trial(row.device, *row.arguments), row.device
    seconds = trial.clock(trial.call, device)
    tuned = trial.tuned_peers() if options.peers else []
    live = {point["index"]: point["ms"] for point in tuned}
    for name, make in trial.peers.items():
        if options.peers and (options.compile or name != COMPILED):
            with failures.reported(f"{name} for {row.trial.__name__}"):
                live[name] = trial.clock(make(), device) * 1e3
    peers = live | {f"{name}*": ms for name, ms in row.recorded_ms.items() if name not in live}
    peer_recall = (
        trial.peer_recall() if options.peers and trial.peer_recall else row.recorded_recall
    )
    ceilings = measure.ceilings(device)
    floors = [amount / ceilings[unit] for unit, amount in trial.work.items() if unit in ceilings]
    figures = {
        "ms": seconds * 1e3,
        "ratio": min(peers.values()) / (seconds * 1e3) if peers else None,
        "share": max(floors, default=0) / seconds,
        "slowdown": seconds / trial.clock(trial.baseline, device) if trial.baseline else 0,
    }
    verdict = {True: "met", False: "MISSED", None: "no peer"}[row.required.met_by(**figures)]
    if verdict == "met" and row.goal.met_by(**figures):
        verdict = "goal"
    if any(trial.costs[name] > limit for name, limit in row.limits.items()):
        verdict = "LIMIT"
    least_recall = peer_recall - RECALL_MARGIN if peer_recall else trial.least_recall
    if least_recall and trial.recall < least_recall:
        verdict = "RECALL"
    return figures | {
        "verdict": verdict,
        "recall": trial.recall,
        "peer_recall": peer_recall,
        "peers_ms": peers,
        "tuned_peers": tuned,
        "costs": trial.costs,
        "peak_bytes": measure.peak_memory(trial.call, device),
        "note": trial.note,
        "kernels": measure.kernel_times(trial.call, device) if options.profile else [],
    }


def print_row(name: str, result: dict[str, Any]) -> None:
    def cell(key: str, form: str, width: int) -> str:
        return (format(result[key], form) if result[key] else "").rjust(width)

    remarks = [f"{peer} {ms:.4g}" for peer, ms in result["peers_ms"].items()]
    if result["slowdown"]:
        remarks.append(f"{result['slowdown']:.2f}x the plain search")
    if result["peer_recall"]:
        remarks.append(f"recall {result['peer_recall']:.3f}")
    print(
        f"{name:5} {cell('ms', '.5g', 9)} {cell('recall', '.3f', 6)} {cell('ratio', '.2f', 6)} "
        f"{cell('share', '.1%', 7)} {result['peak_bytes'] / 2**20:6.0f}  {result['verdict']:8} "
        + ", ".join(filter(None, [*remarks, result["note"]]))
    )
    for point in result["tuned_peers"]:
        print(f"      {format_point(point)}")
    for kernel, count, seconds in result["kernels"][:25]:
        print(f"{seconds * 1e6:12.1f} us {count:4}x {kernel[:64]}")
