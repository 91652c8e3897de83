"""Saving and loading: exact, atomic, and safe on a bad file."""

import functools
import json
import os
import random
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import labkit as lk
from labkit.data.files import write_atomically
from tests.helpers import (
    assert_same_run,
    assert_weights,
    fitted,
    network,
    noisy_lab,
    noisy_network,
    plain_lab,
    points,
    refused,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    """A checkpoint of `noisy_lab` in the middle of its second epoch."""
    fitted(noisy_lab(), 4).save(tmp_path / "run.labkit")
    return tmp_path / "run.labkit"


def run_in_a_new_process(function, folder):
    code = f"from tests.run.test_checkpoints import *; {function.__name__}(Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, folder], cwd=ROOT, check=True, timeout=300)


def test_the_file_is_one_safetensors_file(path):
    assert list(path.parent.iterdir()) == [path]
    with safetensors.safe_open(path, "pt") as file:
        assert file.keys() and file.metadata()


def test_loading_brings_back_history_settings_and_edits(tmp_path):
    def build():
        lab = fitted(noisy_lab(), 2)
        lab.set(lr=0.2, batch_size=6, clip=lk.Clip(value=0.1))
        lab.model[0].bias.data.add_(1)
        return lab

    fitted(build(), 3).save(str(tmp_path / "run.labkit"))
    loaded = noisy_lab(noisy_network(seed=9))
    loaded.load(str(tmp_path / "run.labkit"))
    assert {edit.iteration for edit in loaded.history.edits} == {2}
    assert_same_run(fitted(loaded, 4), fitted(build(), 7))
    loaded.rewind(6)
    assert_same_run(loaded, fitted(build(), 4))


def test_saving_before_the_first_step_and_loading_into_a_lab_that_went_further(tmp_path):
    noisy_lab().save(tmp_path / "run.labkit")
    lab = fitted(noisy_lab(), 5)
    lab.set(lr=1.0)
    lab.advance("backward")
    lab.load(tmp_path / "run.labkit")
    assert_same_run(fitted(lab, 4), fitted(noisy_lab(), 4))


def test_a_loss_module_that_was_set_midway_is_loaded_with_its_options(tmp_path):
    lab, loaded = (plain_lab(loss=nn.CrossEntropyLoss()) for _ in range(2))
    fitted(lab, 2).set(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]), label_smoothing=0.3))
    lab.save(tmp_path / "run.labkit")
    loaded.load(tmp_path / "run.labkit")
    assert_same_run(fitted(loaded, 2), fitted(lab, 2))


def test_a_function_that_was_set_midway_is_not_taken_for_its_namesake(tmp_path):
    def constant(iteration, epoch, rate):
        return rate

    slow, fast = (lk.SGD(functools.partial(constant, rate=rate)) for rate in (0.1, 0.5))
    lab, loaded = fitted(plain_lab(updater=slow), 2), plain_lab(updater=slow)
    lab.set(updater=fast)
    lab.save(tmp_path / "run.labkit")
    with refused("constant"):
        loaded.load(tmp_path / "run.labkit")
    loaded.set(updater=fast)
    loaded.load(tmp_path / "run.labkit")
    assert_same_run(fitted(loaded, 2), fitted(lab, 2))


class NoisyRows(Dataset):
    def __init__(self):
        self.x, self.y = points()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        noise = torch.randn(4) + np.random.randn() + random.gauss()
        return self.x[row] + 0.1 * noise, self.y[row]


SOURCES = {
    "tensors": noisy_lab,
    "loader": lambda: noisy_lab(data=DataLoader(NoisyRows(), batch_size=8, shuffle=True)),
}


def resume_each(folder):
    for path in list(folder.iterdir()):
        lab = SOURCES[path.suffix[1:]]()
        lab.load(path)
        fitted(lab, 10 - lab.iteration).save(path)


def test_a_new_process_resumes_mid_epoch_and_at_an_epochs_end(tmp_path):
    for source, build in SOURCES.items():
        for steps in (4, 6):
            fitted(build(), steps).save(tmp_path / f"{steps}.{source}")
    run_in_a_new_process(resume_each, tmp_path)
    for path in tmp_path.iterdir():
        build = SOURCES[path.suffix[1:]]
        resumed = build()
        resumed.load(path)
        assert_same_run(resumed, fitted(build(), 10))


def kill_50_savers(folder):
    """Forks children that save for ever, and kills each at another moment of a save."""
    path, lab, reader = folder / "run.labkit", fitted(noisy_lab(), 4), noisy_lab()
    started = time.perf_counter()
    lab.save(path)
    duration = time.perf_counter() - started
    for attempt in range(50):
        listen, speak = os.pipe()
        child = os.fork()
        if child == 0:
            try:
                lab.save(path)
                os.write(speak, b"!")
                while True:
                    lab.save(path)
            finally:
                os._exit(1)
        os.close(speak)
        os.read(listen, 1)
        os.close(listen)
        time.sleep(duration * attempt / 50)
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        reader.load(path)
        assert_same_run(reader, lab)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_killed_during_save_never_loses_the_earlier_file(tmp_path):
    # Forking is safe only in a process with no other threads, which pytest's may not be.
    run_in_a_new_process(kill_50_savers, tmp_path)


def test_a_write_that_dies_after_10_bytes_leaves_the_earlier_file(path):
    def die(temporary):
        Path(temporary).write_bytes(b"0123456789")
        raise OSError("the disk is full")

    before = path.read_bytes()
    with pytest.raises(OSError, match="full"):
        write_atomically(path, die)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def with_header(content, change):
    (size,) = struct.unpack("<Q", content[:8])
    header = json.loads(content[8 : 8 + size])
    change(header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + content[8 + size :]


def replace_metadata(text):
    def change(header):
        header["__metadata__"] = dict.fromkeys(header["__metadata__"], text)

    return lambda content: with_header(content, change)


def rename_a_tensor(header):
    header["stranger"] = header.pop(next(name for name in header if name != "__metadata__"))


DAMAGE = {
    "empty": lambda content: b"",
    "ten bytes": lambda content: content[:10],
    "half": lambda content: content[: len(content) // 2],
    "last byte missing": lambda content: content[:-1],
    "oversized header": lambda content: struct.pack("<Q", 2**62) + content[8:],
    "garbled header": lambda content: content[:8] + b"\xff" * 20 + content[28:],
    "text": lambda content: b"iteration,loss\n0,1.5\n",
    "no metadata": lambda content: with_header(content, lambda header: header.pop("__metadata__")),
    "metadata is no JSON": replace_metadata("{"),
    "metadata is a list": replace_metadata("[]"),
    "metadata nests for ever": replace_metadata("[" * 100_000),
    "a tensor is missing": lambda content: with_header(content, rename_a_tensor),
    "a flipped bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_and_the_lab_is_untouched(path, damage):
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    lab = fitted(noisy_lab(), 2)
    with refused(path.name, kind=ValueError):
        lab.load(path)
    assert_same_run(fitted(lab, 2), fitted(noisy_lab(), 4))


def test_a_file_from_torch_save_is_refused(path):
    torch.save(noisy_network().state_dict(), path)
    with refused(path.name, kind=ValueError):
        noisy_lab().load(path)


def test_a_missing_file_is_named(tmp_path):
    with refused("nowhere.labkit", kind=FileNotFoundError):
        noisy_lab().load(tmp_path / "nowhere.labkit")


def wider_head():
    model = noisy_network()
    model[4] = nn.Linear(6, 7)
    return model


@pytest.mark.parametrize(
    "build, facts",
    [
        (lambda: noisy_lab(wider_head()), ["4.weight", (3, 6), (7, 6)]),
        (lambda: noisy_lab(network()), ["0.weight", "1.weight"]),
        (lambda: noisy_lab(data=lk.Data(*points(30), batch_size=8)), [22, 30]),
    ],
)
def test_a_checkpoint_of_another_lab_names_the_difference(path, build, facts):
    lab = fitted(build(), 2)
    expected = lab.fork()
    with refused(*facts, kind=ValueError):
        lab.load(path)
    assert_same_run(fitted(lab, 2), fitted(expected, 2))


def test_shared_and_transposed_parameters_are_saved(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
        model[0].weight = model[1].weight = nn.Parameter(torch.randn(4, 4).double().T)
        return plain_lab(model, updater=lk.Adam())

    lab, loaded = fitted(build(), 2), build()
    lab.save(tmp_path / "run.labkit")
    loaded.load(tmp_path / "run.labkit")
    assert_weights(fitted(loaded, 2).model, fitted(lab, 2).model)
