"""Read what a loss divides by from its autograd graph"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor

from fastai_accum.utils.nests import tensors_in
from fastai_accum.utils.tolerances import wide_dtype
from fastai_accum.utils.torch_private import input_shape, result_shape, saved

Count: TypeAlias = Tensor | float  # a tensor stays on its device, so that nothing has to wait for it

_DECLARED = "fastai_accum count"  # a key in a graph node's metadata


def total(tensors: Sequence[Tensor]) -> Tensor:
    "Return the sum of one or more tensors."
    return sum(tensors[1:], tensors[0])


def nonzero(count: Count) -> Count:
    "Return `count`, or 1 in the place of 0, without asking the device which it is."
    return count + (count == 0)


def declare(loss: Tensor, count: Count | None) -> Tensor:
    "Return `loss`, marked as a sum that has been divided by `count`, or with None as a plain sum."
    loss = torch.clone(loss)  # the method of fastai's classes would return a view
    if (node := cast(Any, loss.grad_fn)) is not None:
        node.metadata[_DECLARED] = count
    return loss


def is_declared(node: Any) -> bool:
    return _DECLARED in node.metadata


_PASSING = ("Alias", "Clone", "ToCopy", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Neg")
_ADDING = ("AddB", "Sub", "Rsub", "Stack")


def parents_of(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def divisor_at(node: Any) -> Tensor | None:
    "Return the number that `node` divides by, if it multiplies or divides by one number that has no gradient."
    name, ((first, _), *others) = node.name(), node.next_functions or [(None, 0)]
    if not name.startswith(("MulB", "DivB")) or len(parents_of(node)) != 1 or (others and not first and "Div" in name):
        return None
    other = torch.as_tensor(saved(node, "other" if first else "self"), dtype=torch.float64 if name[-1] == "1" else None)
    if other.ndim:
        return None
    other = other.double() if other.is_cpu else other  # a Python number arrives as a tensor of its own type
    return other if "Div" in name else 1 / other.to(wide_dtype(other))


def is_linear(node: Any) -> bool:
    "Return whether `node` only adds, rearranges or scales what it is given."
    return node.name().startswith((*_PASSING, *_ADDING)) or divisor_at(node) is not None


@dataclass
class Term:
    "One reduction in a loss."

    node: Any
    count: Count | None  # what its sum is divided by; None for a plain sum
    others: tuple[Count, ...] = ()  # whatever else it is divided by, such as the inverse of its weight


def _own_count(node: Any) -> Count | None:
    name = node.name()
    if name.startswith("NllLoss") and saved(node, "reduction") == 1:
        return cast(Tensor, saved(node, "total_weight"))
    if name.startswith("Mean") or saved(node, "reduction") == 1:
        return input_shape(node).numel() / max(1, result_shape(node).numel())
    return None


def terms_behind(node: Any, divisor: Count | None = None, others: tuple[Count, ...] = ()) -> list[Term] | None:
    "Return the reductions that reach `node` through sums and scalings, or None if anything else does."
    every = others if divisor is None else (*others, divisor)
    if is_declared(node):
        return [Term(node, node.metadata[_DECLARED], every)]
    if node.name().startswith(("Mean", "Sum", "Dot")) or saved(node, "reduction") in (1, 2):
        return [Term(node, divisor, others) if (count := _own_count(node)) is None else Term(node, count, every)]
    if not is_linear(node):
        return None
    if (own := divisor_at(node)) is not None:  # the division that is nearest to a sum gives its count
        divisor, others = (own, every) if node.name().startswith("Div") else (divisor, (*others, own))
    found = [terms_behind(parent, divisor, others) for parent in parents_of(node)]
    return None if None in found else [term for terms in found for term in terms or ()]


def may_be_clamped(term: Term) -> bool:
    "Return whether `term` is a sum that has been divided by exactly 1, as `total / max(1, count)` is for no targets."
    return not is_declared(term.node) and _own_count(term.node) is None and bool(term.count == 1)


def _silence_if_empty(term: Term) -> None:
    "Make a term's gradient 0 if it is a mean of no targets, which is 0/0. Plain `nll_loss` does so by itself."
    node, count = term.node, term.count
    is_plain = node.name().startswith("NllLoss") and saved(node, "reduction") == 1 and saved(node, "weight") is None
    if count is not None and not is_plain and (isinstance(count, Tensor) or not count):
        has_any = torch.as_tensor(count != 0)
        node.register_hook(lambda new, _: tuple(each if each is None else each.where(has_any, 0) for each in new))


def counts_of(loss: Tensor) -> list[Count | None] | None:
    "Return what each term of `loss` divides by, or None if its graph does not tell."
    if loss.grad_fn is None or not (terms := terms_behind(loss.grad_fn)):
        return None
    for term in terms:
        _silence_if_empty(term)
    return [term.count for term in terms]


def labelled(nest: Any, shift: int = 0, ignored: int = -100) -> Count:
    "Return how many labels in `nest` are not `ignored`, leaving out the first `shift` of each row."
    ids = [each for each in tensors_in(nest) if each.dtype == torch.int64 and each.ndim > shift]
    counts = [(each[..., shift:] != ignored).sum() for each in ids if each.ndim == max(map(Tensor.dim, ids))]
    return torch.stack(counts).min() if counts else 0


def weighed(loss: Tensor, weight: Count) -> Tensor:
    "Return `loss` times `weight` in at least float32. A weight of 0 gives 0, even if the loss is 0/0."
    loss = loss.to(wide_dtype(loss))
    if not isinstance(weight, Tensor):
        return loss * weight if weight else loss.nan_to_num(0, 0, 0) * 0
    return (loss * weight).where(weight != 0, 0)


def stand_in_loss(pred: Any, *_: Any) -> Tensor:
    "Return a loss for any prediction, which takes about the memory that cross-entropy would."
    floats = [each for each in tensors_in(pred) if each.is_floating_point() and each.layout == torch.strided]
    scalars = [each for each in floats if not each.ndim and each.requires_grad]
    return total(scalars or [each.log_softmax(-1).neg().sum() for each in floats] or [torch.zeros(())])
