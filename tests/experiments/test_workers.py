"""Several workers give the numbers of one process, and stop together."""

import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import labkit as lk
from labkit import launch
from labkit.runtime import team
from tests.experiments import worker_labs
from tests.experiments.worker_labs import outcome, own_batches, regression_lab, two_headed_lab
from tests.helpers import assert_weights, noisy_lab, refused, weights_of


def assert_same_outcome(actual, expected):
    assert actual["steps"] == expected["steps"]
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=0, atol=1e-10)
    assert list(actual["epochs"]) == list(expected["epochs"])
    for name, values in expected["epochs"].items():
        np.testing.assert_allclose(actual["epochs"][name], values, rtol=0, atol=1e-10, err_msg=name)


def test_two_workers_match_one_process_and_the_lab_goes_on(tmp_path, monkeypatch):
    alone, lab = two_headed_lab(), two_headed_lab(micro_batch=3)
    seen, watched, sums = [], [], []
    for each in (alone, lab):
        each.fit(steps=2, progress=False)  # the workers join in the middle of an epoch
        each.every(worker_labs.slow_down_and_stop, epochs=1)
    lab.every(lambda lab: seen.append(lab.model), epochs=1)
    lab.every(lk.Checkpoint(tmp_path / "last"), epochs=1)
    lab.watch("loss", lambda step: watched.append(len(step.losses["kind"])), every=3)
    all_reduce = torch.distributed.all_reduce

    def counted(buffer, **options):
        sums.append(buffer.numel())
        all_reduce(buffer, **options)

    monkeypatch.setattr(torch.distributed, "all_reduce", counted)
    alone.fit(epochs=10, progress=False)
    lab.fit(epochs=10, progress=False, workers=2)

    assert_same_outcome(outcome(lab), outcome(alone))
    np.testing.assert_allclose(lab.history.steps, alone.history.steps, rtol=0, atol=1e-10)
    assert seen == [lab.model] * 3
    assert watched == [7, 7]
    assert sums == [sum(p.numel() for p in lab.model.parameters())] * 7

    resumed = two_headed_lab()
    resumed.load(tmp_path / "last")
    for each in (alone, lab, resumed):
        each.fit(steps=2, progress=False)
        assert_same_outcome(outcome(each), outcome(alone))
    lab.rewind(10)
    with refused("workers", kind=lk.ReplayError):
        lab.rewind(5)
    lab.rewind(1)


def test_a_dead_worker_stops_the_fit_and_the_checkpoint_stands(tmp_path):
    leader = os.getpid()

    class Mortal(nn.Module):  # as in a notebook, no other process can import it
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + self.training
            if os.getpid() != leader and self.calls > 5:
                os._exit(1)
            return x

    def build():
        lab = noisy_lab()
        lab.model.append(Mortal())
        return lab

    lab, saved = build(), {}
    lab.every(lk.Checkpoint(tmp_path / "last"), epochs=1)
    lab.every(lambda lab: saved.update(weights_of(lab.model)), epochs=1)
    with pytest.warns(UserWarning, match="BatchNorm1d"), refused("died", kind=RuntimeError):
        lab.fit(epochs=10, progress=False, workers=2)
    assert lab.iteration == 5
    lab.fit(steps=1, progress=False)

    resumed = build()
    resumed.load(tmp_path / "last")
    assert resumed.epoch == 2
    assert_weights(resumed.model, saved)


def test_what_cannot_reach_a_worker_is_refused():
    with refused("iterator"):
        regression_lab(iter(own_batches(0))).fit(workers=2, progress=False)
    with refused("workers", 0):
        two_headed_lab().fit(workers=0)
    lab = two_headed_lab()
    lab.model.stream = (number for number in range(3))
    with refused("pickled", "generator"):
        lab.fit(workers=2, progress=False)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [(None, ["1,2,0", "2,0,1", "0,1,2"]), ("7,4,5", ["4,5,7", "5,7,4", "7,4,5"])],
)
def test_each_local_worker_sees_another_gpu_under_the_leaders_number(monkeypatch, listed, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    found = [launch.visible_gpus(torch.device("cuda", 1), rank) for rank in (1, 2, 3)]
    assert found == [{"CUDA_VISIBLE_DEVICES": gpus} for gpus in expected]
    assert launch.visible_gpus(torch.device("cpu"), 1) == {}


class Group(SimpleNamespace):
    """Stands in for a process group of two."""

    __hash__ = object.__hash__

    def rank(self):
        return 0

    def size(self):
        return 2


@pytest.mark.parametrize(
    ("back_ends", "own", "other", "expected"),
    [
        ("cpu:gloo,cuda:nccl", ["cuda:0"], "GPU 1", "nccl"),
        ("cuda:nccl", ["cuda:0"], "GPU 1", "nccl"),
        ("cuda:nccl", ["cuda:1"], "GPU 1", "gloo"),  # NCCL refuses two workers on one GPU
        ("cuda:nccl", ["cuda:0"], None, "gloo"),
        ("cuda:nccl", ["cpu"], None, "gloo"),
        ("cuda:nccl", ["cuda:0", "cuda:2"], "GPU 1", "gloo"),
        ("cpu:gloo,cuda:gloo", ["cuda:0"], "GPU 1", "gloo"),
        ("cpu:gloo,cuda:gloo", ["mps"], None, "gloo"),
    ],
)
def test_nccl_gets_only_what_it_can_carry(monkeypatch, back_ends, own, other, expected):
    def all_reduce(buffer, group):
        kind = "cuda" if buffer.is_cuda else "cpu"
        used.append((kind, dict(pair.split(":") for pair in group.back_ends.split(","))[kind]))

    used, devices = [], [torch.device(name) for name in own]
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: group.back_ends)
    monkeypatch.setattr(
        torch.distributed, "new_group", lambda backend: Group(back_ends=f"cpu:{backend}")
    )
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=f"GPU {gpu.index}")
    )
    buffer = SimpleNamespace(device=devices[0], is_cuda=devices[0].type == "cuda")
    buffer.cpu, buffer.copy_ = lambda: torch.zeros(1), lambda summed: None

    two = team._team_of.__wrapped__(Group(back_ends=back_ends))
    two.choose_back_end([two.own_gpu(devices), other])
    two.add_up(buffer)
    assert used == [("cuda", "nccl") if expected == "nccl" else ("cpu", "gloo")]
    assert "cpu:gloo" in two.group.back_ends  # for the messages


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """What each of two `torchrun` nodes on loopback found, and their folder."""
    folder = tmp_path_factory.mktemp("nodes")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    processes = [
        subprocess.Popen([*command, f"--node-rank={rank}", worker_labs.__file__, folder])
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.terminate()
            process.wait()
    return [torch.load(folder / f"results {rank}") for rank in range(2)], folder


def test_nodes_match_one_process_and_callbacks_run_once(nodes):
    results, folder = nodes
    alone = two_headed_lab()
    alone.every(worker_labs.slow_down_and_stop, epochs=1)
    alone.fit(epochs=10, progress=False)
    for result in results:
        assert_same_outcome(result["same data"], outcome(alone))
        assert result["same data"]["lr"] == 0.05 / 8
    assert sorted(path.name for path in folder.glob("callback*")) == [
        f"callback {epoch} 0" for epoch in (1, 2, 3)
    ]


def test_nodes_with_three_batches_and_two_all_finish(nodes):
    first, second = own_batches(0), own_batches(1)
    joined = [tuple(map(torch.cat, zip(*pair))) for pair in zip(first, second)] + first[2:]
    alone = regression_lab(joined)
    alone.fit(epochs=2, progress=False)
    for result in nodes[0]:
        assert_same_outcome(result["own data"], outcome(alone))


@pytest.mark.parametrize("scene", ["NaN on one", "error on one"])
def test_trouble_on_one_node_stops_all_with_equal_parameters(nodes, scene):
    first, second = (result[scene] for result in nodes[0])
    assert first["steps"] == second["steps"] == 1
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in first["weights"].values())
    if scene == "error on one":
        assert "Worker 1" in first["message"] and "the disk is full" in first["message"]


def test_a_node_that_dies_in_the_sum_leaves_the_other_at_a_whole_step(nodes):
    folder = nodes[1]
    assert "A worker died" in (folder / "death").read_text("utf-8")
    alone, survivor = two_headed_lab(), two_headed_lab()
    survivor.load(folder / "survivor")
    assert survivor.iteration == 2
    alone.fit(steps=4, progress=False)
    survivor.fit(steps=2, progress=False)
    assert_same_outcome(outcome(survivor), outcome(alone))
