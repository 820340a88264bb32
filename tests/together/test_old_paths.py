"""pickle finds every name that an export of an earlier release can hold."""

import pickle

import pytest

from fastai_accum.old_paths import _MOVED


def unpickled(module, name):
    return pickle.loads(f"cfastai_accum.{module}\n{name}\n.".encode())


def test_every_moved_name_is_found():
    for old, (new, names) in _MOVED.items():
        for name in names.split():
            assert unpickled(old, name) is unpickled(new, name)


def test_an_old_module_holds_nothing_else():
    with pytest.raises(AttributeError, match="Splitting"):
        unpickled("micro_batch", "Splitting")
