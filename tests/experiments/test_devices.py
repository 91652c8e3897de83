"""Every device present gives the CPU's numbers. A fake GPU checks placement and host reads."""

import os

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

import labkit as lk
from labkit.data.trees import leaves
from labkit.runtime.devices import choose_device, repeatable_kernels, usual_kernels
from tests.experiments.worker_labs import TwoHeads, weighted_data
from tests.helpers import assert_weights, fitted, network, points, refused, seeded

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.mps.is_available()]
EVERYTHING = {
    "loss": {"kind": "crossentropy", "size": "mse"},
    "class_weight": {"kind": {0: 2.0}},
    "metrics": {"kind": ["accuracy", "perplexity"]},
    "weighted_metrics": {"size": ["mae"]},
    "updater": {"*.bias": lk.SGD(0.1, momentum=0.9), "*": lk.Adam(lk.schedules.Cosine(0.01, 99))},
    "regularization": [lk.L1(1e-3), lk.L2(1e-3), lk.WeightDecay(0.01)],
    "clip": lk.Clip(norm=0.5, per="layer"),
    "average": lk.Average(0.9),
}


def full_lab(device, **settings):
    data = weighted_data(40, 1, batch_size=8, validation=0.2)
    return lk.Lab(seeded(TwoHeads), data, **EVERYTHING, device=device, **settings)


@pytest.mark.parametrize("micro_batch", [None, 3])
@pytest.mark.parametrize("device", DEVICES)
def test_a_device_trains_travels_and_saves_as_the_cpu_does(device, micro_batch, tmp_path):
    lab, expected = fitted(full_lab(device, micro_batch=micro_batch), 9), fitted(full_lab("cpu"), 9)
    np.testing.assert_allclose(lab.history.epochs, expected.history.epochs, rtol=1e-3)
    assert {p.device.type for p in lab.model.parameters()} == {device}
    lab.rewind(6)
    lab.save(tmp_path / "run")
    loaded = full_lab("cpu")
    loaded.load(tmp_path / "run")
    assert_weights(fitted(loaded, 3).model, expected.model, 1e-4)


@pytest.mark.parametrize("present", [("cuda", "mps"), ("mps",), ()])
def test_auto_takes_cuda_then_mps_then_the_cpu(monkeypatch, present):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in present)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in present)
    assert choose_device("auto").type == (*present, "cpu")[0]


def test_a_device_that_is_not_there_is_refused():
    with refused("cuda:99", "cpu"):
        lk.Lab(network(), lk.Data(*points()), loss="crossentropy", device="cuda:99")


@pytest.mark.parametrize(
    ("name", "rank", "current", "expected"),
    [
        ("auto", 1, 0, 1),
        ("cuda", 1, 0, 1),
        ("cuda", 5, 0, 1),
        ("cuda", 1, 3, 3),
        ("cuda:0", 1, 0, 0),
    ],
)
def test_under_torchrun_each_worker_takes_its_own_gpu(monkeypatch, name, rank, current, expected):
    now = [current]
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: now[-1])
    monkeypatch.setattr(torch.cuda, "set_device", now.append)
    monkeypatch.setattr(torch, "empty", lambda size, device: None)
    assert choose_device(name) == torch.device("cuda", expected)
    assert now[-1] == expected


def kernel_settings():
    return {
        "on": torch.are_deterministic_algorithms_enabled(),
        "only warns": torch.is_deterministic_algorithms_warn_only_enabled(),
        "fills": torch.utils.deterministic.fill_uninitialized_memory,
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
    }


@pytest.mark.parametrize("users", ["default", "warn", "error"])
def test_the_users_kernel_settings_are_never_weakened_and_come_back(monkeypatch, request, users):
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode("default"))
    torch.set_deterministic_debug_mode(users)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before, environment, gpu = kernel_settings(), dict(os.environ), torch.device("cuda")
    expected = {"on": True, "only warns": users != "error", "fills": users != "default"}
    expected["cudnn"] = True, False
    with pytest.raises(KeyboardInterrupt), repeatable_kernels(gpu):
        with repeatable_kernels(gpu):  # as when one lab calls another
            assert kernel_settings() == expected
        with usual_kernels():
            assert kernel_settings()["on"] == before["on"]
        assert kernel_settings() == expected and os.environ == environment
        raise KeyboardInterrupt
    assert kernel_settings() == before
    with repeatable_kernels(torch.device("cpu")):
        assert kernel_settings() == before


class Host(TorchFunctionMode):
    """Answers each read of a fake device's tensor with ones, and notes when it came."""

    ANSWERS = {"item": 1.0, "__float__": 1.0, "__int__": 1, "__bool__": True}

    def __init__(self):
        super().__init__()
        self.now, self.reads, self.uploads = lambda: None, [], []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, first = getattr(function, "__name__", ""), (*arguments, None)[0]
        far = isinstance(first, FakeTensor)
        if far and name in (*self.ANSWERS, "tolist", "cpu"):
            self.reads.append(self.now())
            return np.ones(first.shape).tolist() if name == "tolist" else self.ANSWERS[name]
        if name == "to" and not far and any(str(a).startswith("meta") for a in arguments[1:]):
            self.uploads.append((self.now(), tuple(first.shape)))
            result = function(first, *(a for a in arguments[1:] if isinstance(a, torch.dtype)))
            return self.fake(result)
        if name in ("zeros", "ones", "empty", "tensor") and "meta" in str(
            (keywords or {}).get("device")
        ):
            return self.fake(function(*arguments, **{**keywords, "device": "cpu"}))
        return function(*arguments, **(keywords or {}))

    def fake(self, tensor):
        return FakeTensor(self.mode, tensor.detach().to("meta"), torch.device("meta"))


@pytest.fixture
def fake_gpu():
    """Fake tensors on the meta device: like a GPU's, they refuse to mix with the CPU's."""
    host = Host()
    host.mode = FakeTensorMode(allow_non_fake_inputs=True)
    with host:
        yield host


@pytest.mark.parametrize(
    ("settings", "epoch", "check"), [({}, 35, 50), ({"micro_batch": 4, "check_every": 6}, 4, 6)]
)
def test_an_unwatched_run_waits_only_at_checks_and_epoch_ends(fake_gpu, settings, epoch, check):
    model = TwoHeads()
    for layer in model.children():
        layer.weight, layer.bias = (
            torch.nn.Parameter(fake_gpu.fake(p)) for p in layer.parameters()
        )
    lab = lk.Lab(model, weighted_data(8 * epoch, 1, batch_size=8), **EVERYTHING, **settings)
    fake_gpu.now, fake_gpu.uploads = lambda: lab.iteration, []
    lab.fit(steps=check + 1, progress=False)

    # The check lies inside its step, whose figures are read once it is counted.
    assert set(fake_gpu.reads) == {epoch, check - 1, check, check + 1}
    assert lab.history.length == check + 1
    assert {when for when, shape in fake_gpu.uploads if shape[1:]} == {0}  # the arrays move once
    assert {when for when, _ in fake_gpu.uploads} == {0, epoch}  # and then each epoch's order
    parts = lab._run.state.parts
    held = [block.state for block in parts.layout.blocks], parts.averages.values
    assert {tensor.device.type for tensor in leaves(held)} == {"meta"}
