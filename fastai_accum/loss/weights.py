"""Find the weight that each piece's loss has in the whole batch's"""

from fastai_accum.loss.reading import Divided, Reading, Unsettled


def _is_near(first: float, second: float, allowed: float) -> bool:
    return abs(first - second) <= allowed * abs(second)


def _whole_divisor(name: str, pairs: list[tuple[Divided, Reading]]) -> float | None:
    "Return what the whole batch would divide by, if every piece divides by a fixed multiple of its count `name`."
    counts = [reading.numbers.get(name, 0) for _, reading in pairs]
    points = sorted((count, term.by) for count, (term, _) in zip(counts, pairs, strict=True) if count and term.by)
    is_explained = (bool(term.by) if count else term.is_empty for count, (term, _) in zip(counts, pairs, strict=True))
    if not points or min(counts) < 0 or not all(is_explained):
        return None
    (fewest, lowest), (most, highest), allowed = points[0], points[-1], max(each.tolerance for _, each in pairs)
    if not all(_is_near(by / count, highest / most, allowed) for count, by in points):
        return None
    # The chunks of one sequence have the same rows.
    whole = sum(n / (each.chunks if name.startswith("rows") else 1) for n, (_, each) in zip(counts, pairs, strict=True))
    # Users add a small number to a count, to guard against 0. The whole batch would have it only once.
    if most > 1.2 * fewest:
        return highest + (highest - lowest) / (most - fewest) * (whole - most)
    guarded = next((each for term, _ in pairs for each in term.divisors if _is_near(each, most, allowed)), most)
    return highest * (whole + guarded - most) / guarded


def _is_divisor(name: str, term: Divided, reading: Reading) -> bool:
    count = reading.numbers.get(name, 0)
    return any(_is_near(each, count, reading.tolerance) for each in term.divisors) if count else term.is_empty


class Weights:
    "Works out the weights of the pieces of one fit's updates, and remembers which terms are plain sums."

    def __init__(self) -> None:
        # Pieces of one size do not tell `total / 4` from `total / len(x)`, so this is learnt where the sizes differ.
        self.are_sums: dict[int, list[bool | None]] = {}  # by the number of terms

    def of_pieces(self, readings: list[Reading]) -> list[list[float]]:
        "Return each piece's weight for each term, or raise `Unsettled`."
        full = [each for each in readings if any(term.by for term in each.terms)]
        if len(sizes := {len(each.terms) for each in full}) > 1:
            raise Unsettled("it has other terms for some samples than for others")
        if any(len({each.constants.get(key) for each in full} - {None}) > 1 for one in full for key in one.constants):
            raise Unsettled("it uses a value from Python that differs from one part of the batch to another")
        count, missing = max(sizes, default=1), Divided(None, [], True)
        terms = [each.terms if len(each.terms) == count else [missing] * count for each in readings]
        known = self.are_sums.get(count, [None] * count)
        found = [
            self._of_term(list(zip(own, readings, strict=True)), known[i])
            for i, own in enumerate(zip(*terms, strict=True))
        ]
        if len({each.samples for each in full}) > 1:
            self.are_sums[count] = [is_sum for is_sum, _ in found]
        return [list(own) for own in zip(*(weights for _, weights in found), strict=True)]

    @staticmethod
    def _of_term(pairs: list[tuple[Divided, Reading]], is_sum: bool | None) -> tuple[bool | None, list[float]]:
        live = [(term.by, reading) for term, reading in pairs if term.by]
        if not live:
            return is_sum, [0.0] * len(pairs)
        names = sorted(live[0][1].numbers, key=lambda name: not name.startswith("sum"))
        fitting = {name: whole for name in names if (whole := _whole_divisor(name, pairs))}
        named = [name for name in fitting if all(_is_divisor(name, *pair) for pair in pairs)]
        if all(_is_near(by, live[0][0], reading.tolerance) for by, reading in live):
            if len({reading.samples for _, reading in live}) > 1:
                is_sum = not any(name.startswith("sum") for name in named)
            if not (named or (fitting and is_sum is False)) or is_sum:
                return True, [1.0] * len(pairs)
        # A piece with nothing to count has a divisor only by a guard. If that is not small, no multiple explains it.
        is_guarded = any(term.is_empty and term.by for term, _ in pairs)
        multiples = ["rows"] * ("rows" in fitting) + [*fitting] * (not is_guarded)
        if not (name := next(iter(named or multiples), None)):
            raise Unsettled("it divides by a number that is no count of the samples or of their targets")
        return False, [(term.by or 0) / fitting[name] * bool(reading.numbers.get(name)) for term, reading in pairs]
