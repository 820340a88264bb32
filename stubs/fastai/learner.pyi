# What we use of a `Learner`. No `__getattr__`, unlike the real class, so that mypy catches a misspelt attribute.
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from .callback.core import Callback

class Learner:
    model: nn.Module
    dls: Any
    dl: Any
    cbs: Any
    opt: Any
    opt_func: Any
    loss_func: Any
    splitter: Callable[[nn.Module], Any]
    metrics: Any
    recorder: Any
    logger: Any
    path: Any
    model_dir: Any
    lr: Any
    wd: float | None
    wd_bn_bias: bool
    train_bn: bool
    training: bool
    epoch: int
    n_epoch: int
    iter: int
    n_iter: int
    pct_train: float
    xb: tuple[Any, ...]
    yb: tuple[Any, ...]
    pred: Any
    loss: Tensor
    loss_grad: Tensor
    smooth_loss: Tensor
    def __init__(self, dls: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None: ...
    def add_cbs(self, cbs: Iterable[Callback]) -> Learner: ...
    def add_cb(self, cb: Any) -> Learner: ...
    def remove_cb(self, cb: Any) -> Learner: ...
    def remove_cbs(self, cbs: Iterable[Callback]) -> Learner: ...
    def create_opt(self) -> None: ...
    def fit(self, n_epoch: int, *args: Any, **kwargs: Any) -> None: ...
    def one_batch(self, i: int, b: Any) -> None: ...
    def to_detach(self, b: Any) -> Any: ...

class AvgMetric:
    func: Any
    def accumulate(self, learn: Learner) -> None: ...

class AvgLoss:
    def accumulate(self, learn: Learner) -> None: ...

class Recorder(Callback):
    loss: Any
    train_metrics: bool

class SkipToEpoch(Callback): ...

def load_model(file: Any, model: Any, opt: Any, device: Any = ..., **options: Any) -> None: ...
