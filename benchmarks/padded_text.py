"""Text of uneven length

distilgpt2 on 128 shuffled paragraphs of Python's documentation, cut at 128 tokens: 4 windows of 32 at micro-batch 4,
timed as in the section above. The Trainer pads each micro-batch to its own longest paragraph. `n_tokens=512`
is what its micro-batch holds at its longest. Every row trains on the same tokens, so the speed-up is that of tokens
per second; it is from the total time, less the first window's. The last column, which sets the memory, is the most
positions that went through the model at once.

The last two rows are the Trainer's own ways to save padding. `group_by_length` changes which samples share an update.
`batch_rebalance` does not, and varies the micro-batch's size as `n_tokens` does. Both shuffle, so their windows are
not the other rows'.
"""

import copy
from functools import partial
from typing import Any

from common import table
from models import PADDING, CausalLM, collate_pair, own_loss, paragraphs
from peers import Job, quartiles, splitting, taking_turns, with_trainer

TOOLS = {"Trainer": with_trainer} | {
    "`MicroBatch(4, pad_idx=…)`": partial(splitting, size=4, pad_idx=PADDING),
    "`MicroBatch(n_tokens=512, pad_idx=…)`": partial(splitting, n_tokens=512, pad_idx=PADDING),
}
GROUPED = {
    f"Trainer, `{name}`": partial(with_trainer, sampling=name) for name in ("group_by_length", "batch_rebalance")
}


def run() -> list[str]:
    model, tools = CausalLM(), TOOLS | GROUPED
    items, lengths = [{"input_ids": ids} for ids in paragraphs()[:128]], {name: [] for name in tools}

    def collate(name: str, chosen: list[Any]) -> Any:
        lengths[name] += [len(item["input_ids"]) for item in chosen]
        return collate_pair(chosen)

    jobs = {name: Job(items, own_loss, 4, 32, partial(collate, name)) for name in tools}
    models, largest = {name: copy.deepcopy(model) for name in tools}, dict.fromkeys(tools, 0)

    def note(name: str, _: Any, inputs: Any) -> None:
        largest[name] = max(largest[name], inputs[0].numel())

    for name in tools:
        models[name].gpt.get_input_embeddings().register_forward_pre_hook(partial(note, name))
    seconds = taking_turns({name: partial(tool, jobs[name], models[name]) for name, tool in tools.items()})
    rates = {name: sum(lengths[name][32:]) / sum(seconds[name][1:]) for name in tools}
    baseline, rows = "Trainer", []
    for name in tools:
        by_window = quartiles(seconds[baseline], seconds[name]) if name in TOOLS and name != baseline else ""
        speed_up = f"{rates[name] / rates[baseline]:.2f}×"
        rows.append([name, f"{rates[name]:.0f}", speed_up, by_window, f"{seconds[name][0]:.1f} s", largest[name]])
    header = ["", "tokens/s", "speed-up over the Trainer", "by window", "first window", "positions"]
    return [table(header, rows)]
