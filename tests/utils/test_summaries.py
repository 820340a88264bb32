"""A dataset is told from another without loading a sample, and is the same wherever it is built."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.all import CategoryBlock, DataBlock, RandomSplitter, TransformBlock
from fastai.tabular.all import Categorify, Normalize, TabularPandas
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset, random_split

from fastai_accum.utils.summaries import are_alike, have_same_data, summarise, summarise_data

ROWS = 200
X = torch.arange(ROWS * 3.0).view(ROWS, 3).sin()
TABLE = pd.DataFrame({"x": X[:, 0], "kind": list("abcd") * (ROWS // 4), "y": list("uv") * (ROWS // 2)})


class Own(Dataset):
    def __init__(self, rows):
        self.rows, self.cache = rows, [None] * len(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        raise AssertionError("a sample was loaded")


def kept(seed):
    return list(RandomSplitter(seed=seed)(range(ROWS))[0])


def by_block(seed):
    block = DataBlock(
        (TransformBlock, CategoryBlock),
        get_x=X.__getitem__,
        get_y=lambda row: row % 2,
        splitter=RandomSplitter(seed=seed),
    )
    return block.dataloaders(range(ROWS), bs=8).train


def tabular(seed):
    splits = RandomSplitter(seed=seed)(TABLE)
    return TabularPandas(TABLE, [Categorify, Normalize], "kind", "x", "y", splits=splits).dataloaders(8).train


LOADERS = {
    "DataBlock": by_block,
    "tabular": tabular,
    "random_split": lambda seed: DataLoader(
        random_split(TensorDataset(X), [0.8, 0.2], torch.Generator().manual_seed(seed))[0]
    ),
    "sampler": lambda seed: DataLoader(TensorDataset(X), 8, sampler=SubsetRandomSampler(kept(seed))),
    "own table": lambda seed: DataLoader(Own(TABLE.iloc[kept(seed)])),
    "own files": lambda seed: DataLoader(Own([f"/data/{row}.jpg" for row in kept(seed)])),
    "own array": lambda seed: DataLoader(Own(X.numpy()[kept(seed)])),
    "list of batches": lambda seed: [{"x": each} for each in X[kept(seed)].split(8)],
    "datasets": lambda seed: DataLoader(datasets.Dataset.from_pandas(TABLE).train_test_split(0.2, seed=seed)["train"]),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_split_is_told_from_another_of_the_same_length(kind):
    first, same, other = (summarise_data(LOADERS[kind](seed)) for seed in (0, 0, 1))
    assert have_same_data(first, same) and not have_same_data(first, other)


def test_files_may_be_mounted_elsewhere_but_not_relabelled():
    def of(folder, first="cat"):
        return summarise_data(
            DataLoader(Own([f"{folder}/{first}/0.jpg", f"{folder}/dog/1.jpg", f"{folder}/cat/2.jpg"]))
        )

    assert have_same_data(of("/scratch/17"), of("C:\\data")) and not have_same_data(of("/data"), of("/data", "dog"))


@given(st.integers(1, 3000), st.integers(0, 2999), st.floats(1e-3, 1e6))
def test_rounding_is_let_pass_and_one_changed_value_is_not(count, at, scale):
    values = np.random.default_rng(count).normal(size=count) * scale
    changed = values.copy()
    changed[at % count] = -np.sign(values[at % count]) * 3 * scale
    assert are_alike(summarise(values), summarise(values.astype(np.float32)))
    assert not are_alike(summarise(values), summarise(changed))


def test_a_huge_dataset_is_not_read_whole():
    huge = torch.ones(()).expand(10**7, 3, 224, 224)
    assert list(summarise_data(DataLoader(TensorDataset(huge)))) == ["dataset.tensors.0"]
