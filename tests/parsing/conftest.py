import pytest
import torch

import labkit as lk


@pytest.fixture(scope="session")
def treebank():
    """A part of the generated treebank, small enough for an epoch to take a few steps."""
    whole = lk.datasets.treebank()
    return lk.parsing.Treebank(whole.train[:48], whole.dev[:12], whole.test[:12])


@pytest.fixture
def parser(treebank):
    torch.manual_seed(0)
    return lk.parsing.Parser(treebank.train, hidden=[16, 8])
