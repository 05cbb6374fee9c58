"""Runs the checks of `rank_checks` on every rank: `python ranks_main.py FOLDER DEVICE BACKEND SIZE`.

Each check has a process group of its own, so one that fails on a single rank does not take the later ones with it.
A rank writes FOLDER/CHECK-RANK.txt, which holds "passed" or a traceback.
"""

import gc
import importlib
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from rank_checks import common, context, decode, experts, groups, page, triangles, whole_models

MODULES = context, decode, experts, groups, page, triangles, whole_models


def run(rank, folder, kind, backend, size):
    torch.set_num_threads(1)
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    for name in os.environ["CHECKS"].split():
        timeout = timedelta(seconds=180 if kind == "cuda" else 60)  # a GPU's ranks wait while others compile
        store = dist.FileStore(str(folder / f"{name}.store"), size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        torch.manual_seed(0)
        try:
            (check,) = (getattr(module, name) for module in MODULES if hasattr(module, name))
            check(common.World(rank, size, device, folder))
            dist.all_gather_object([None] * size, None)
            outcome = "passed"
        except BaseException:  # pytest's failures are no Exceptions
            outcome = traceback.format_exc()
        (folder / f"{name}-{rank}.txt").write_text(outcome)
        if backend == "nccl":
            gc.collect()  # a communicator waits for the graphs that use it
        dist.destroy_process_group()


if __name__ == "__main__":
    folder, kind, backend, size = sys.argv[1:]
    start = "fork" if kind == "cpu" and sys.platform == "linux" else "spawn"
    if start == "fork":  # these take seconds, which the ranks then share
        importlib.import_module("torch._dynamo")
        if "loading" in os.environ["CHECKS"]:
            importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    arguments = Path(folder), kind, backend, int(size)
    torch.multiprocessing.start_processes(run, arguments, int(size), start_method=start)
