"""BatchNorm from scratch

A ResNet of three blocks on Fashion-MNIST: 250 updates of 32 images, Adam, one cycle up to 0.01. Accuracy on the 10,000
test images, as mean ± standard deviation of 3 seeds. GroupNorm's update does not depend on the micro-batch.
"""

from functools import partial

import torch
import torch.distributed as dist
from common import accuracy, loader, over_seeds, quiet_learner, table
from fastai.optimizer import Adam
from models import fashion_mnist, small_resnet
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastai_accum import AccumulateBatchNorm, AccumulateGradients


def train(micro_batch: int, sliding: bool, norm: type, seed: int) -> float:
    torch.manual_seed(seed)
    model, chosen = small_resnet(norm), torch.randperm(60000)[: 250 * 32]
    wrapped: nn.Module = model
    if dist.is_initialized():
        wrapped, chosen = DistributedDataParallel(model), chosen[dist.get_rank() :: dist.get_world_size()]
    dl = loader([part[chosen] for part in fashion_mnist("train")], micro_batch)
    callbacks = [AccumulateGradients(32, exact=sliding)] * (micro_batch < 32) + [AccumulateBatchNorm()] * sliding
    quiet_learner(wrapped, dl, nn.CrossEntropyLoss(), callbacks, opt_func=Adam).fit_one_cycle(1, 1e-2)
    return accuracy(model, fashion_mnist("t10k"))


def run() -> list[str]:
    rows = {"real batch": (32, False, nn.BatchNorm2d), "GroupNorm": (32, False, partial(nn.GroupNorm, 8))}
    rows |= {
        "sliding, micro-batch 2": (2, True, nn.BatchNorm2d),
        "stock BatchNorm, micro-batch 2": (2, False, nn.BatchNorm2d),
    }
    return [
        table(["", "accuracy, %"], ([name, over_seeds(partial(train, *setting))] for name, setting in rows.items()))
    ]
