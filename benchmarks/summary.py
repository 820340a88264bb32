"""The summary that opens the page of figures. It copies each figure from its section, so the two cannot differ."""

import re
from collections.abc import Mapping

from common import table


def figure(section: str, row: str, column: str, which: int = 0) -> str:
    "Return a cell without its range. It is the `which`-th one in the section that has this row and this column."
    found = []
    for lines in re.findall(r"(?m)(?:^\|.*\n)+", section):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines.splitlines())
        found += [cells[header.index(column)] for cells in rows if cells[0] == row and column in header]
    return found[which].split(" (")[0]


def summary(sections: Mapping[str, str]) -> str:
    "Return the summary of these `sections`, which are given by the names of their scripts."

    def row(name: str, question: str, answer: str, *cells: tuple[str, str] | tuple[str, str, int]) -> list[str]:
        anchor = re.sub(r"[^\w -]", "", sections[name].partition("\n")[0][3:]).lower().replace(" ", "-")
        return [f"[{question}](#{anchor})", answer.format(*(figure(sections[name], *cell) for cell in cells))]

    def exact_cases(tool: int) -> int:
        return sum("**" in line.split("|")[tool] for line in cases)

    cases = re.findall(r"(?m)^\|.*\de-\d.*", sections["exactness"])
    ours, peers = min(map(exact_cases, (6, 7))), max(map(exact_cases, range(2, 6)))
    time, speed = "time against the bare loop", "speed over the fastest peer's"
    rows = [
        row("exactness", "Is the update exact?", f"In {ours} of {len(cases)} cases. The best peer's is in {peers}"),
        row(
            "budget",
            "Is a budget kept?",
            "Of 200 random learners, {} went over, {} were refused and {} stopped",
            *(("all", column) for column in ("over", "refused", "stopped")),
        ),
        row(
            "speed",
            "Time, against a bare loop",
            "{} for ResNet-18. {} for a tiny MLP, where stock fastai takes {}",
            ("`MicroBatch`", time, 1),
            ("`MicroBatch`", time),
            ("stock fastai", time),
        ),
        row(
            "micro_batch",
            "The same with your own loss",
            "{} if it is a mean, and {} if it is contrastive",
            ("two terms, and it logs", time),
            ("contrastive", time),
        ),
        row(
            "language_models",
            "Speed, against the Trainer and TRL",
            "{} for a full fine-tune, and {} with LoRA",
            ("`to_budget`", speed),
            ("`to_budget`", speed, 1),
        ),
        row(
            "fine_tuning",
            "Time of DPO, against TRL",
            "{}, or {} if split by pairs",
            ("`MicroBatch(2)`", "time over TRL's"),
            ("`MicroBatch(1)`, split by pairs", "time over TRL's"),
        ),
        row(
            "batchnorm_exact",
            "What exact BatchNorm costs",
            "{} passes for ResNet-50",
            ("resnet50, 128 px", "passes at the least memory"),
        ),
        row(
            "batchnorm_finetune",
            "Why BatchNorm matters",
            "Accuracy is {}% on the real batch, and {}% on micro-batches of 2",
            ("real batch", "accuracy, %"),
            ("stock BatchNorm, micro-batch 2", "accuracy, %"),
        ),
        row(
            "planning",
            "What planning costs",
            "{} updates for ResNet-50, and {} for LoRA",
            ("ResNet-50, 32 × 96 px", "planning, in updates", 1),
            ("SmolLM2-135M with LoRA", "planning, in updates"),
        ),
        row(
            "sharding",
            "Sharding on two processes",
            "{} the peak of one process, in {} the time of a loop on FSDP2",
            ("`to_sharded`, `MicroBatch(1)`", "peak (in weights)"),
            ("`to_sharded`, `MicroBatch(1)`", "time"),
        ),
    ]
    return table(["question", "answer"], rows)
