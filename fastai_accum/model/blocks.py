"""A model's repeated blocks, and modules and classes by name"""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList)


def count_parameters(*modules: nn.Module) -> int:
    return sum(parameter.numel() for parameter in {p for module in modules for p in module.parameters()})


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    "`modules`, each once, less those that lie inside another of them."
    inner = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in dict.fromkeys(modules) if module not in inner]


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    "The modules of one class that stand in the model's sequences and hold most of its weights. Empty if none repeat."
    by_class: dict[type, list[nn.Module]] = defaultdict(list)
    for container in model.modules():
        for child in container.children() if isinstance(container, _CONTAINERS) else ():
            if count_parameters(child) and not isinstance(child, nn.ModuleList):
                by_class[type(child)].append(child)
    groups = [(count_parameters(*group), group) for group in map(outermost, by_class.values()) if len(group) > 1]
    large = [group for size, group in groups if size >= 0.7 * max(size for size, _ in groups)]

    def rank(group: list[nn.Module]) -> tuple[bool, bool, int]:
        has_parts = any(True for _ in group[0].children())
        return has_parts and type(group[0]) is not nn.Sequential, has_parts, len(group)

    return max(large, key=rank, default=[])


def blocks_of(model: nn.Module) -> list[nn.Module]:
    "The repeated ones, or else its children."
    return repeated_blocks(model) or list(filter(count_parameters, model.children())) or [model]


def select(model: nn.Module, wanted: Any, argument: str) -> list[Any]:
    "The modules or parameters meant by `wanted`: themselves, their classes, their names with `*`, or a list of those."
    named = {**dict(model.named_modules()), **dict(model.named_parameters(remove_duplicate=False))}
    found: list[Any] = []
    for item in [wanted] if isinstance(wanted, str | type) or not hasattr(wanted, "__iter__") else wanted:
        if isinstance(item, str):
            matches = [part for name, part in named.items() if fnmatchcase(name, item)]
        else:
            matches = [
                part for part in named.values() if (isinstance(part, item) if isinstance(item, type) else part is item)
            ]
        if not matches:
            raise ValueError(
                f"{argument} has {item!r}, which is not in the model. See model.named_modules() for what is."
            )
        found += matches
    return found


def called_modules(model: nn.Module, wanted: Any) -> list[nn.Module]:
    "The outermost of the modules that `modules=wanted` means, with a list's items in its place."
    named = select(model, wanted, "modules")
    if not named or not all(isinstance(each, nn.Module) for each in named):
        raise ValueError(f"modules={wanted!r} must name modules of the model. See model.named_modules().")
    return outermost([part for each in named for part in (each if isinstance(each, nn.ModuleList) else [each])])
