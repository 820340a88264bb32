import os
from collections import Counter, defaultdict

import matplotlib
import pytest
import torch
from fastai.learner import AvgSmoothLoss
from fastcore.basics import defaults
from hypothesis import HealthCheck, settings

QUICK_TESTS_PER_FILE = 3

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes asks the hub for a kernel when it is imported
matplotlib.use("Agg")
torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel
defaults.use_cuda = False

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _accumulate_in_any_precision(self, learn):
    self.count += 1
    loss = learn.loss.detach().mean().cpu()
    self.val = torch.lerp(loss, self.val.to(loss.dtype), self.beta)


# fastai's smoothed loss raises on float64.
AvgSmoothLoss.accumulate = _accumulate_in_any_precision


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--device", default="standin", help="the type of device for on_device.py")
    parser.addoption("--kills", type=int, default=8, help="how many processes each case of test_kills.py kills")
    parser.addoption("--long", action="store_true", help="every case of the tests that are marked `long`")
    parser.addoption("--quick", action="store_true", help="one case of each file's first tests that are not slow")


def pytest_configure(config):
    # For the tests that start other processes.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH", "")]
    )


def _without_long_sweeps(items):
    counts = Counter()
    for item in items:
        if mark := item.get_closest_marker("long"):
            seen = counts[item.path, item.originalname]
            counts[item.path, item.originalname] += 1
            if "one_in" not in mark.kwargs or seen % mark.kwargs["one_in"]:
                continue
        yield item


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        items[:] = _without_long_sweeps(items)
    if config.getoption("--quick"):
        by_file = defaultdict(dict)
        for item in items:
            if not item.get_closest_marker("slow"):
                by_file[item.path].setdefault(item.originalname, item)
        items[:] = [item for tests in by_file.values() for item in list(tests.values())[:QUICK_TESTS_PER_FILE]]
