"""Load small batches, and get the update of a large one"""

from fastai.callback.core import Callback

from fastai_accum.core.callback import WindowCallback
from fastai_accum.core.objective import read_rescale
from fastai_accum.core.setup import Rescale, Setup, Size
from fastai_accum.utils.messages import true_or_false, whole_number


class AccumulateGradients(WindowCallback):
    "Add up the gradients of several small batches, and make the update that one large batch would give."

    _sets_update, _exact = True, True
    _needs_whole_gradient = (
        "no gradient is complete until the last batch. Give the loader the large batch size, and use MicroBatch()."
    )

    def __init__(
        self,
        n_samples: Size | None = None,  # Update after this many samples
        *,
        n_batches: Size | None = None,  # Or after this many batches
        n_tokens: Size | None = None,  # Or after this many targets, not counting padding
        rescale: Rescale = "auto",  # What the loss divides by: "auto", "samples", or a function `f(pred, *yb)`
        exact: bool = True,  # False takes the batches one by one, even where that only approximates the update
    ) -> None:
        sizes = {"n_samples": n_samples, "n_batches": n_batches, "n_tokens": n_tokens}
        given = {unit: size for unit, size in sizes.items() if size is not None}
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(
                f"AccumulateGradients needs exactly one of n_samples, n_batches and n_tokens, but got {found}. "
                "For example, AccumulateGradients(64) updates the weights after every 64 samples."
            )
        [(self._unit, size)] = given.items()
        self._size, self._rescale = size if callable(size) else whole_number(self._unit, size), read_rescale(rescale)
        self._exact = true_or_false("exact", exact)

    def _setup(self, is_fit: bool) -> Setup:
        return Setup(gather=(self._unit, self._size), exact=self._exact, rescale=self._rescale)

    def _for_reference(self, batches: int) -> Callback | None:
        return None if self._rescale == "auto" else AccumulateGradients(n_batches=batches, rescale=self._rescale)
