"""Write one so that a crash cannot spoil it, and find the newest that is whole"""

import os
import pickle
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fastai_accum.runs.values import KIND, fingerprint
from fastai_accum.utils.messages import Warnings
from fastai_accum.utils.nests import map_leaves, map_tensors
from fastai_accum.utils.replicas import Replicas
from fastai_accum.utils.torch_private import is_sharded

FORMAT = 1
_END = 10**18
# What reading a damaged file raises. A disk that refuses to be read is not among them.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    FileNotFoundError,
    EOFError,
    RuntimeError,
    ValueError,
)


class Name(NamedTuple):
    "Of a checkpoint. They sort by age."

    fit: int
    updates: int = _END

    @property
    def is_end(self) -> bool:
        return self.updates == _END

    def __str__(self) -> str:
        return f"fit{self.fit}-" + ("end" if self.is_end else f"update{self.updates:06}")


def _name_of(path: Path) -> Name | None:
    "Return the checkpoint that a file belongs to, or None if we would not have given it that name."
    found = re.fullmatch(r"fit(\d+)-(?:end|update(\d+))", path.stem)
    name = found and Name(int(found[1]), int(found[2] or _END))
    return name if name and str(name) == path.stem else None


def _write_whole(value: dict[str, Any], path: Path) -> None:
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            torch.save({"format": FORMAT, **value}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in folder.iterdir():
        with path.open("rb") as file:
            sums[path.name] = 0
            for block in iter(partial(file.read, 2**24), b""):
                sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums


class _IndexOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return lambda *parts: "/".join(parts)
        is_own = module in ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
        if "." not in name and (is_own or module in ("torch", "torch.serialization")):
            found = super().find_class(module, name)
            is_index = is_own and isinstance(found, type) and found.__module__ == module
            if is_index or isinstance(found, torch.dtype) or name in ("Size", "_get_layout"):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")


def _write_apart(shared: Any, folder: Path, replicas: Replicas) -> Any:
    "`shared` with a note in the place of each tensor that has been written."
    import torch.distributed.checkpoint as dcp  # it takes a second, which one process can save

    tensors: dict[str, Tensor] = {}

    def note(tensor: Tensor) -> Any:
        if not tensor.ndim or not tensor.numel() or tensor.layout != torch.strided:
            return cast(Any, tensor).full_tensor() if is_sharded(tensor) else tensor
        tensors[key := str(len(tensors))] = tensor
        placements = cast(Any, tensor).placements if is_sharded(tensor) else None
        layout = placements and [getattr(each, "dim", None) for each in placements]
        return {KIND: "apart", "key": key, "shape": tensor.shape, "dtype": tensor.dtype, "sharded by": layout}

    notes = map_tensors(note, shared)
    try:
        dcp.save(tensors, checkpoint_id=folder, process_group=replicas.group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise OSError(next(iter(error.failures.values()))[0]) from None
    return notes


def _blank(note: dict[str, Any], mesh: Any) -> Tensor:
    "Of a sharded tensor, each process reads the rows that it is to hold now, and keeps them in host memory."
    if mesh is None or not note.get("sharded by"):
        return torch.empty(note["shape"], dtype=note["dtype"])
    from torch.distributed.tensor import Replicate, Shard, empty

    dim = note["sharded by"][-1]
    placements = [*[Replicate()] * (mesh.ndim - 1), Replicate() if dim is None else Shard(dim)]
    return empty(note["shape"], dtype=note["dtype"], device_mesh=mesh, placements=placements).cpu()


def _read_apart(notes: Any, folder: Path, mesh: Any) -> Any:
    import torch.distributed.checkpoint as dcp

    tensors: dict[str, Tensor] = {}

    def is_note(node: Any) -> bool:
        return isinstance(node, torch.Size) or (isinstance(node, dict) and node.get(KIND) == "apart")

    def blank(leaf: Any) -> Any:
        return tensors.setdefault(leaf["key"], _blank(leaf, mesh)) if isinstance(leaf, dict) else leaf

    shared = map_leaves(blank, notes, is_leaf=is_note)
    reader: Any = dcp.FileSystemReader(folder)  # type: ignore[attr-defined]
    with (folder / ".metadata").open("rb") as file:
        index = _IndexOnly(file).load()
    reader.read_metadata = lambda **_: index
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # each process reads alone, on purpose
        dcp.load(tensors, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
    return shared


class Folder:
    "The checkpoints of one run. All processes call each method, and must see the same `path`."

    def __init__(self, path: Path, keep: int, replicas: Replicas, warnings: Warnings, mesh: Any = None) -> None:
        self.path, self.keep, self.replicas, self.warnings = path, keep, replicas, warnings
        self._mesh = mesh  # of a sharded model
        self._unread: set[Path] = set()

    def _names(self) -> list[Name]:
        return sorted(filter(None, map(_name_of, self.path.glob("fit*.pt"))))

    def _on_first_process(self, work: Callable[[], None]) -> None:
        "A failure is raised on all."
        failure = None
        try:
            if not self.replicas.rank:
                work()
        except (OSError, RuntimeError) as error:  # torch reports a full disk as either
            failure = str(error.__context__ or error)
        if failure := self.replicas.exchange(failure)[0]:
            raise OSError(failure)

    @contextmanager
    def locked(self) -> Iterator[None]:
        "Keep other scripts out for the block. The system frees the lock of one that was killed."
        with ExitStack() as stack:
            is_taken = False
            with suppress(
                OSError, NotImplementedError
            ):  # a folder that cannot be written is warned of at the first save
                try:
                    if not self.replicas.rank:
                        self.path.mkdir(parents=True, exist_ok=True)
                        stack.enter_context(FileLock(self.path / "lock", timeout=0))
                except Timeout:
                    is_taken = True
            if self.replicas.exchange(is_taken)[0]:
                raise ValueError(
                    f"Another script is training in {self.path}, and the two would overwrite each other's checkpoints. "
                    "Stop that one, or give Resumable another name."
                )
            yield

    def fits(self) -> dict[int, tuple[dict[str, Any] | None, list[Name]]]:
        "Return each fit's record, if it has one that can be read, and the names of its checkpoints."
        found: dict[int, tuple[dict[str, Any] | None, list[Name]]] = {}
        for fit, names in groupby(self._names() if not self.replicas.rank else (), lambda name: name.fit):
            found[fit] = self._read(self._record(fit)), list(names)
        found = dict(self.replicas.exchange(found)[0])
        for file in [
            self._record(fit) for fit, (record, _) in found.items() if not record and self._record(fit).exists()
        ]:
            self._unread.add(file)
            self.warnings.once(
                f"damage in {file}", f"{file} is damaged, so that fit is known only by its order and sizes."
            )
        return found

    def _record(self, fit: int) -> Path:
        return self.path / f"fit{fit}-record.pt"

    def write_record(self, fit: int, record: dict[str, Any]) -> None:
        "Replace a fit's record if the disk allows. Only the first process writes, and the others do not wait."
        with suppress(OSError, RuntimeError):  # a full disk is warned of at the next save
            if not self.replicas.rank:
                self._write_record(fit, record)

    def _write_record(self, fit: int, record: dict[str, Any]) -> None:
        self._set_aside([self._record(fit)])
        _write_whole(record | {"apart": None}, self._record(fit))

    def write(self, name: Name, shared: Any, own: Any, record: dict[str, Any]) -> bool:
        "False, with a warning, if it could not be written."
        file, apart = self.path / f"{name}.pt", self.path / f"{name}.tensors"
        whole = {"shared": shared, "own": self.replicas.exchange_tensors(own, torch.device("cpu")), "apart": None}
        try:
            self._on_first_process(partial(self._make_room, name, record))
            if self.replicas.count > 1 or self._mesh is not None:
                whole["shared"] = _write_apart(shared, apart, self.replicas)
                self._on_first_process(lambda: whole.update(apart=_checksums(apart)))
            self._on_first_process(partial(_write_whole, whole, file))
        except OSError as error:
            if not file.exists():
                shutil.rmtree(apart, ignore_errors=True)
            self.warnings.once(
                f"write of {file}",
                f"{file} could not be written ({error}). Training goes on, and earlier checkpoints are kept. Check "
                "that the disk has room and that the folder is writable.",
            )
            return False
        return True

    def _make_room(self, name: Name, record: dict[str, Any]) -> None:
        "Clear away what this fit has from `name` on, which it could not resume from, and write its record."
        self.path.mkdir(parents=True, exist_ok=True)
        later = [each for each in self._names() if each.fit == name.fit and each >= name]
        self._set_aside([self.path / f"{each}.pt" for each in later])
        self._remove(later)
        self._write_record(name.fit, record)

    def _set_aside(self, files: list[Path]) -> None:
        for file in self._unread.intersection(files):
            for path in filter(Path.exists, (file.with_suffix(".tensors"), file)):
                names = (path.with_name(f"{path.name}.unread{number or ''}") for number in count())
                path.rename(next(each for each in names if not each.exists()))
            self._unread.remove(file)

    def prune(self, newest: Name, good: Name) -> None:
        "Delete old checkpoints, but not the `good` one, nor those of other unfinished fits. No process waits."
        if self.replicas.rank:
            return
        names = self._names()
        ended = {name.fit for name in names if name.is_end}
        others = [name for name in names if name.fit != newest.fit and name.fit in ended]
        own = [name for name in names if name.fit == newest.fit and name <= newest]
        starts = [name for name in own[:-1] if not name.updates]
        old = starts + [name for name in others + own if name not in starts][: -self.keep]
        self._remove([name for name in old if not name.is_end and name != good])

    def _remove(self, names: list[Name]) -> None:
        "Delete these, and what a killed process has left. A file that is held open waits for the next time."
        drafts = [each for each in self.path.glob("fit*.draft") if _name_of(each)]
        for path in {self.path / f"{name}.pt" for name in names}.union(drafts) - self._unread:
            with suppress(OSError):
                path.unlink()
        for folder in self.path.glob("fit*.tensors"):
            if _name_of(folder) and not folder.with_suffix(".pt").exists():
                shutil.rmtree(folder, ignore_errors=True)

    def newest(self, names: list[Name]) -> tuple[Name, dict[str, Any]] | None:
        "Return the newest of these checkpoints that is whole, with its contents."
        for name in reversed(names):
            found = self._read(file := self.path / f"{name}.pt")
            if all(self.replicas.exchange(found is not None)) and found:
                return name, found
            if self.replicas.count > 1 and not all(self.replicas.exchange(file.exists())):
                raise ValueError(f"Not every process can see {file}. Put learn.path on a disk that they share.")
            self._unread.add(file)
            self.warnings.once(
                f"damage in {file}",
                f"{file} is damaged, so the fit resumes from the checkpoint before it, or restarts if there is none. "
                "The file is kept.",
            )
        return None

    def _read(self, file: Path) -> dict[str, Any] | None:
        found: dict[str, Any] | None = None
        with suppress(*_DAMAGE), zipfile.ZipFile(file) as archive:
            found = None if archive.testzip() else torch.load(file, map_location="cpu", weights_only=True)
        if found and found["format"] > FORMAT:
            raise ValueError(f"{file} is from a newer version of fastai_accum. Upgrade to resume from it.")
        if not found or found["apart"] is None:
            return found
        with suppress(FileNotFoundError, pickle.UnpicklingError):
            if _checksums(apart := file.with_suffix(".tensors")) == found["apart"]:
                return found | {"shared": _read_apart(found["shared"], apart, self._mesh)}
        return None

    @property
    def _notes(self) -> Path:
        return self.path / f"next{self.replicas.rank}.pt"

    def next_batches(self) -> dict[str, int]:
        "The fingerprint of this process's batch after each checkpoint, where it got that far. Not collective."
        return (self._read(self._notes) or {}).get("after", {})  # type: ignore[no-any-return]

    def note_next_batch(self, name: Name, batch: Any) -> None:
        kept, mark = set(map(str, self._names())) - {str(name)}, fingerprint(batch)
        marks = {key: each for key, each in self.next_batches().items() if key in kept}
        with suppress(OSError, RuntimeError):  # a full disk has been warned of
            _write_whole({"after": marks | {str(name): mark}, "apart": None}, self._notes)
