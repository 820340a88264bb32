"""Runs the named benchmarks, or all, and rewrites their sections of the page of figures."""

import argparse
import importlib
import multiprocessing
import platform
import re
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import torch
from common import DEVICE
from summary import summary

from fastai_accum.utils.messages import plural

PAGE = Path(__file__).parents[1] / "nbs" / "benchmarks.md"
BENCHMARKS = [
    "exactness",
    "speed",
    "short_fits",
    "padded_text",
    "language_models",
    "fine_tuning",
    "scaling",
    "micro_batch",
    "budget",
    "planning",
    "coupled_models",
    "batchnorm_scratch",
    "batchnorm_finetune",
    "batchnorm_unet",
    "batchnorm_exact",
    "batchnorm_cost",
    "processes",
    "stepping",
    "sharding",
    "rotation",
    "growth",
    "checkpointing",
    "one_sample",
    "sequences",
    "long_runs",
]
# Longest first, with the two that take 10 GB apart. The rest follow, and those that launch processes run alone.
FIRST = ["batchnorm_unet", "budget", "language_models", "batchnorm_finetune", "batchnorm_exact", "padded_text"]
ALONE = ["processes", "sharding"]
INTRODUCTION = """---
title: Benchmarks
description: Every current figure, with its method
---

{summary}

Each question links to its section, which gives the method, the spread and the hardware.

`make bench` writes this page, and `make bench ONLY=name` one section of it. On a CPU two sections run at a time, each
on one thread.{whole_run}

Timed runs take turns in one process; a ratio is the median over the rounds, with the range in brackets unless a section
says otherwise. Memory is the peak of the tensors made during a run, so it leaves out the weights and the dataset.
Only the sections that name torch's profiler measure the scratch space inside a CPU's kernels. A *window* is the large
batch: the samples of one update. *Checkpoints* are activation checkpoints.
"""


def hardware(with_peers: bool) -> str:
    device = (
        torch.cuda.get_device_name()
        if DEVICE.type == "cuda"
        else f"an {platform.machine()} CPU, {plural(torch.get_num_threads(), 'thread')}"
    )
    packages = ["torch", "fastai", *["lightning", "transformers", "trl"] * with_peers]
    return ", ".join([device, *(f"{package} {version(package)}" for package in packages)])


def section(name: str) -> str:
    warnings.simplefilter("ignore")  # some rows are inexact on purpose
    torch.set_num_threads(1)
    module = importlib.import_module(name)
    title, _, method = (module.__doc__ or "").partition("\n\n")
    torch.manual_seed(0)
    parts = [
        f"## {title}",
        method.strip(),
        *module.run(),
        f"Measured by `benchmarks/{name}.py` on {hardware(hasattr(module, 'Job'))}.",
    ]
    return "\n\n".join(parts) + "\n"


def write(new: list[str], whole_run: str = "") -> None:
    old = re.split(r"\n(?=## )", PAGE.read_text(encoding="utf-8"))[1:]
    sections = {key: part for part in old + new for key in re.findall(r"Measured by `benchmarks/(\w+)\.py`", part)}
    parts = [
        INTRODUCTION.format(summary=summary(sections), whole_run=whole_run),
        *map(sections.__getitem__, BENCHMARKS),
    ]
    PAGE.write_text("\n".join(parts), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    start, others = time.monotonic(), [name for name in dict.fromkeys(FIRST + BENCHMARKS) if name not in ALONE]
    for group in others, *([name] for name in ALONE):
        with multiprocessing.get_context("spawn").Pool(1 + (DEVICE.type == "cpu"), maxtasksperchild=1) as pool:
            for text in pool.imap_unordered(section, [name for name in group if name in names]):
                print(f"{text}({(time.monotonic() - start) / 60:.0f} minutes so far)\n", flush=True)
                write([text])
    if names == BENCHMARKS:
        write([], f" Every figure here comes from one run, which took {(time.monotonic() - start) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
