"""How much of a difference is rounding"""

from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastai_accum.utils.torch_private import DisableTorchFunction, without_python_dispatch


class Tolerance(NamedTuple):
    "The relative differences that count as rounding."

    update: float  # between two gradients of a whole model
    loss: float  # between two ways to take one loss, or one output
    statistics: float  # between BatchNorm's numbers in two passes
    step: float  # between 1 and the next number


Precision: TypeAlias = torch.dtype | Literal["TF32"] | None
_TOLERANCES: dict[Precision, Tolerance] = {
    torch.float64: Tolerance(1e-9, 1e-11, 1e-10, 2**-52),
    torch.float32: Tolerance(1e-5, 1e-5, 1e-5, 2**-23),
    "TF32": Tolerance(5e-3, 2e-3, 1e-4, 2**-10),
    torch.float16: Tolerance(3e-2, 1e-2, 2e-3, 2**-10),
    torch.bfloat16: Tolerance(3e-2, 3e-2, 1e-2, 2**-7),
}


def tolerance(*dtypes: Precision) -> Tolerance:
    "Return the tolerance of the least precise floating-point type among `dtypes`."
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=_TOLERANCES[torch.float64])


def agree(first: Any, second: Any, *dtypes: Precision) -> bool:
    "Whether two tensors or numbers differ by rounding only, in their own types or in `dtypes`."
    a, b = (
        value.detach().as_subclass(Tensor) if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        for value in (first, second)
    )
    if a.shape != b.shape:
        return False
    allowed = tolerance(a.dtype, b.dtype, *dtypes).loss
    a, b = (value.cpu().double().nan_to_num(0.0, 0.0, 0.0) for value in (a, b))
    return bool((a - b).norm() <= allowed * b.norm())


def rounds_to(model: nn.Module) -> Precision:
    "What the products of `model`'s float32 layers round their inputs to. None if they do not."
    if not (weights := [each for each in model.parameters() if each.dtype == torch.float32 and not is_lazy(each)]):
        return None
    device, value = weights[0].device, 1 + 2**-9 + 2**-12  # bfloat16 loses both terms, and TF32 the last
    side = 20 if device.type == "cpu" else 64  # large enough for the quick kernels
    uses_cudnn = any(each.ndim > 2 for each in weights) or any(isinstance(each, nn.RNNBase) for each in model.modules())
    with DisableTorchFunction(), without_python_dispatch(), torch.autocast(device.type, enabled=False):
        x = torch.full((side, side), value, dtype=torch.float32, device=device)
        results = [x @ (ones := torch.ones_like(x))]
        if uses_cudnn:
            images = x.expand(1 if x.is_cpu else 32, side, side)[..., None].contiguous()
            results.append(F.conv2d(images, ones[..., None, None]))
        lost = max(float((each / side - value).abs().max()) for each in results)
    return torch.bfloat16 if lost > 2**-10 else "TF32" if lost > 2**-13 else None


def wide_dtype(tensor: Tensor) -> torch.dtype:
    "Return the type in which to sum `tensor`: at least float32, since half precision overflows or rounds."
    return torch.promote_types(tensor.dtype, torch.float32)
