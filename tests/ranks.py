"""Runs a function of a test file in real processes, one for each rank."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed as dist


def run_ranks(function, ranks, backend, *arguments):
    """Each calls `function(device, *arguments)`. Its file must end by calling `serve_rank`."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
    }
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-u", function.__code__.co_filename, function.__name__, backend]
        command += [f"{folder}/store", str(ranks)]
        processes = [
            subprocess.Popen([*command, str(rank), *arguments], env=environment)
            for rank in range(ranks)
        ]
        try:
            assert [process.wait(300) for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()


def serve_rank(functions):
    name, backend, store, ranks, rank, *arguments = sys.argv[1:]
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=120), int(ranks), int(rank)
    )
    functions[name]("cuda" if backend == "nccl" else "cpu", *arguments)
    dist.barrier()
    dist.destroy_process_group()
    # Gloo's threads can outlive the group, and abort if they free a tensor while Python shuts down.
    os._exit(0)
