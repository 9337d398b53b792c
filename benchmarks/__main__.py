"""Times named workloads, each after checking its result.

Rows: S search, T search at a high recall, F under a filter, U updates, V a quantizer's step,
G gradients and layers, K attention, H Hamming, E encode, D decode, B build, N l2norm and A argmax
on CUDA; C on the CPU. A prefix selects its family (S, C5). With no names, all rows of the default
device run. T1 to T5 run cuVS beside them, and V and C11 vector-quantize-pytorch, wherever it can be
imported.

Studies, on the GPU if there is one:
  sweep, scalars    one size at a time, for PQ and for scalar codes
  stress, scale     awkward data; 100 million vectors
  curves, frontier  what benchmarks.plots draws: sift1m beside Faiss; text1m beside cuVS or HNSW
  tuning            recall by setting
  choices           what build_index chooses, beside the best of a sweep
  shares            time and recall as fewer rows pass a filter; benchmarks.plots draws it too
  perplexity        of a PQCache, beside transformers' QuantizedCache if hqq can be imported
  prefill           pq_attention with many queries, beside decoding the codes first
  generate          a step of a whole model with a PQCache, beside the stock cache

The T rows, F1 to F4, G1, C8, C9, frontier, choices, and shares on a GPU need text1m, which
transformers makes on first use.

The exit status is 1 if anything fails, or if a row misses its required time or recall, or exceeds
a LIMIT on bytes a vector, build time or memory.
"""

import argparse
import json
import platform
import re
import sys
from pathlib import Path

import torch

import torchpq
from benchmarks import data, failures, measure, text, yardstick
from benchmarks.rows import ROWS
from benchmarks.studies import STUDIES, print_study


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="rows skip live peers"
    )
    parser.add_argument("--compile", action="store_true", help="also time torch.compile peers")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=text.MODEL, help="name or folder; embeds text1m")
    source.add_argument("--text", type=Path, help="text1m itself: a torch.save of (base, queries)")
    options = parser.parse_args(argv)
    if options.text and not options.text.is_file():
        parser.error(f"--text: there is no file {options.text}")
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = [] if options.names else [n for n, row in ROWS.items() if row.device == options.device]
    for name in options.names:
        prefix = re.escape(name) + r"(?!\d)" * name[-1:].isdigit()  # C1 does not select C10
        if not (family := [known for known in [*ROWS, *STUDIES] if re.match(prefix, known)]):
            parser.error(f"no workload {name!r}; there are {' '.join([*ROWS, *STUDIES])}")
        chosen += family
    options.names = {name: ROWS[name].device if name in ROWS else options.device for name in chosen}
    if options.device == "cpu" and (gpu := [n for n, on in options.names.items() if on == "cuda"]):
        parser.error(f"{' '.join(gpu)} need a GPU; the C rows run on the CPU")
    return options


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    options = parse_arguments(argv)
    data.text_source = options.text or options.model
    devices = sorted(set(options.names.values()))
    machine = {
        "gpu": torch.cuda.get_device_name() if "cuda" in devices else None,
        "cpu": f"{platform.machine()} {torchpq.build_info()['instruction_set']}",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    ceilings = {device: measure.ceilings(device) for device in devices}
    print(", ".join(f"{key} {value}" for key, value in machine.items() if value))
    for device, rates in ceilings.items():
        print(
            f"{device}: copy {rates['bytes'] / 1e9:.0f} GB/s, {rates['flops'] / 1e12:.3g} TFLOP/s"
        )
    if options.names.keys() & ROWS.keys():
        print(yardstick.HEADER)

    results = {}
    failures.TRACEBACKS.clear()
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        torch.manual_seed(0)
        with failures.reported(name):
            if name in ROWS:
                results[name] = yardstick.run_row(ROWS[name], options)
                yardstick.print_row(name, results[name])
            else:
                for part, results[part] in STUDIES[name](options.device):
                    print_study(part, results[part])
        results |= {name: {"error": error} for name, error in failures.TRACEBACKS.items()}
        report = {"machine": machine, "ceilings": ceilings, "results": results}
        options.json.write_text(json.dumps(report, indent=1))
    failed = [
        name
        for name, result in results.items()
        if "error" in result or (name in ROWS and result["verdict"] in yardstick.MISSES)
    ]
    if failed:
        print(f"Failed or missed a required figure: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
