"""Timing, memory and tables for the benchmarks."""

import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from fastai.basics import SGD, DataLoader, DataLoaders, Learner, default_device, noop
from fastai.callback.progress import ProgressCallback
from torch import Tensor, nn

from fastai_accum.measure.meter import measure_memory

DEVICE = default_device()


def loader(data: Sequence[Tensor], bs: int, **options: Any) -> Any:
    return DataLoader(list(zip(*data, strict=True)), bs=bs, device=DEVICE, **options)


def quiet_learner(
    model: nn.Module, dl: Any, loss: Any, cbs: Iterable[Any] = (), valid: Any = (), **options: Any
) -> Any:
    dls = DataLoaders(dl, list(valid) if isinstance(valid, tuple) else valid)
    dls._device = DEVICE
    learn = Learner(dls, model.to(DEVICE), loss, cbs=list(cbs), **{"opt_func": SGD, "lr": 1e-3, **options})
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def interleaved(runs: dict[str, Callable[[], Any]], rounds: int, warm_up: bool = True) -> dict[str, list[float]]:
    "Seconds for each run, taken in turns so that drift hits all alike."
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds + warm_up):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            start = now()
            runs[name]()
            seconds[name].append(now() - start)
    return {name: times[warm_up:] for name, times in seconds.items()}


def launched(script: str, processes: int, *arguments: str) -> str:
    "What the script prints after RESULT, on that many CPU processes."
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [*torchrun, f"--nproc-per-node={processes}", script, *arguments]
    return subprocess.check_output(command, env=environment, text=True).split("RESULT")[1].strip()


def ratio(times: Sequence[float], baseline: Sequence[float]) -> str:
    "The median of the round-by-round ratios, with their range."
    ratios = [ours / theirs for ours, theirs in zip(times, baseline, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"


def peak_bytes(run: Callable[[], Any]) -> int:
    with measure_memory(DEVICE) as usage:
        run()
    return usage.peak


def profiled_peak(run: Callable[[], Any]) -> int:
    "The most bytes that the device's allocator held for `run` at once, as torch's profiler saw it."
    gc.collect()  # or garbage from an earlier profile, freed during this one, would lower the count
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    own = [event for event in events if event.name() == "[memory]" and event.device_type().name == DEVICE.type.upper()]
    return max(accumulate(event.nbytes() for event in sorted(own, key=lambda event: event.start_ns())))


def megabytes(size: float) -> str:
    return f"{size / 1e6:.2f} MB" if size < 1e7 else f"{size / 1e6:.0f} MB"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def accuracy(model: nn.Module, data: Sequence[Tensor]) -> float:
    with torch.no_grad():
        guesses = torch.cat([model.eval()(x.to(DEVICE)).argmax(1).cpu() for x in data[0].split(250)])
    return 100 * float((guesses == data[1]).float().mean())


def over_seeds(measure: Callable[[int], float], seeds: int = 3) -> str:
    "Mean ± standard deviation."
    values = [measure(seed) for seed in range(seeds)]
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
