"""What only the stand-in can show: the host's waits, and the habits of CUDA that it imitates."""

import warnings

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labkit as lk
from tests.experiments.test_devices import EVERYTHING
from tests.experiments.worker_labs import TwoHeads, weighted_data
from tests.helpers import assert_same_run, fitted, network, noisy_lab, points, seeded
from tests.standin.any_accelerator import assert_every_way_gives_the_same_bits, small_lab


def test_the_standin_is_as_strict_as_a_gpu(device, gauges):
    x = torch.ones(300, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(300)
    for widen in (x.double, lambda: x.to("cpu", torch.float64)):
        with pytest.raises(TypeError, match="float64"):
            widen()
    assert gauges.float64_refusals == 2
    gauges.float64_refusals = gauges.reads = gauges.blocking_uploads = 0

    before, stream = gauges.bytes, torch.get_rng_state()
    noise = torch.rand_like(x)
    assert gauges.bytes - before == 1200 and torch.equal(torch.get_rng_state(), stream)
    assert (gauges.reads, gauges.blocking_uploads) == (0, 0)
    x.sum().item(), x.tolist(), x[noise > 0.5], torch.ones(2).to(device)
    assert (gauges.reads, gauges.blocking_uploads) == (3, 1)


def waits_per_step(lab, gauges):
    """What a longer fit adds, between two checks and within an epoch."""
    fitted(lab, 2)
    totals = []
    for steps in (1, 11):
        gauges.reads = gauges.blocking_uploads = 0
        fitted(lab, steps)
        totals.append(gauges.reads + gauges.blocking_uploads)
    return (totals[1] - totals[0]) / 10


@pytest.mark.parametrize("source", ["arrays", "loader", "dataset"])
def test_a_plain_step_never_waits(device, gauges, source):
    samples = TensorDataset(*points(160))
    data = {
        "arrays": lambda: lk.Data(*samples.tensors, batch_size=8),
        "loader": lambda: DataLoader(samples, 8, shuffle=True),
        "dataset": lambda: lk.Data(torch.utils.data.Subset(samples, range(160)), batch_size=8),
    }[source]()
    assert waits_per_step(noisy_lab(data=data, device=device), gauges) == 0


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_nor_does_one_with_every_setting(device, gauges, micro_batch):
    data = weighted_data(160, 1, batch_size=8)
    lab = lk.Lab(TwoHeads(), data, **EVERYTHING, micro_batch=micro_batch, device=device)
    assert waits_per_step(lab, gauges) == 0


def test_nor_does_one_whose_frozen_layer_was_moved_there(device, gauges):
    model = network()
    model[0].requires_grad_(False)
    lab = fitted(lk.Lab(model, lk.Data(*points(320), batch_size=8), loss="crossentropy"), 2)
    lab.set(device=device)
    fitted(lab, 16)  # frozen values are checked in the steps 1, 2, 4, 8, 16, 32 and so on
    assert waits_per_step(lab, gauges) == 0


def test_a_call_waits_no_more_often_for_more_layers(device, gauges):
    def waits(layers):
        model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(layers)])
        lab = fitted(small_lab(device, model), 2)
        gauges.reads = 0
        fitted(lab, 1)
        return gauges.reads

    assert waits(12) == waits(1)


def test_a_metric_object_adds_one_wait_to_its_own(device, gauges):
    """Picking the rows that count takes one, since their number decides a shape."""
    metric = torchmetrics.classification.MulticlassAccuracy(3, average="micro", validate_args=False)
    data = lk.Data(*points(160), batch_size=8)
    lab = lk.Lab(network(), data, loss="crossentropy", metrics=[metric], device=device)
    assert waits_per_step(lab, gauges) == 1


class CudnnDropout(nn.Module):
    """Draws as cuDNN's recurrent layers do: from a hidden state that is seeded only when due."""

    hidden = torch.Generator()

    def forward(self, x):
        if not self.training:
            return x
        module = torch.get_device_module(x.device)
        if not module.rnn_dropout_is_seeded:
            self.hidden.manual_seed(int(torch.randint(2**31, (), device=x.device)))
            module.rnn_dropout_is_seeded = True
        return x * torch.rand(x.shape, generator=self.hidden).gt(0.3).to(x)


@pytest.mark.parametrize("again", [False, True], ids=["in the model", "in a term too"])
def test_the_hidden_dropout_state_of_cudnn_follows_the_lab(device, again, tmp_path):
    loss = {"output": "crossentropy"}
    if again:
        loss["calm"] = lk.Term(lambda step: step.model(step.inputs).square().mean(1))

    def build():
        return small_lab(device, network().insert(2, CudnnDropout()), loss=loss)

    assert_every_way_gives_the_same_bits(build, tmp_path / "run")


def with_varying_kernels(device, **settings):
    """The last bits of its gradients vary, as those of atomic sums do, unless torch forbids it."""
    noise = torch.Generator().manual_seed(0)

    def jitter(gradient):
        if torch.are_deterministic_algorithms_enabled():
            return gradient
        return gradient * (1 + 2**-16 * torch.randn(gradient.shape, generator=noise)).to(gradient)

    lab = small_lab(device, updater=lk.SGD(0.3, momentum=0.9), **settings)
    for parameter in lab.model.parameters():
        parameter.register_hook(jitter)
    return lab


def test_kernels_that_would_vary_repeat_their_bits(device):
    lab = fitted(with_varying_kernels(device), 12)
    lab.rewind(9)
    assert_same_run(lab, fitted(with_varying_kernels(device), 9))


def test_kernels_that_do_vary_rewind_with_a_warning(device):
    lab = fitted(with_varying_kernels(device, deterministic=False), 12)
    with pytest.warns(UserWarning, match="kernels vary"):
        lab.rewind(9)
    assert lab.iteration == 9


def test_a_kernel_with_no_repeatable_form_runs_quietly(device):
    class Unpool(nn.Module):
        def forward(self, x):
            x.new_zeros(2).put_(x.new_zeros(1, dtype=torch.long), x.new_ones(1))
            return x

    with warnings.catch_warnings(action="error"):
        fitted(small_lab(device, network().append(Unpool())), 1)


def test_a_metric_object_gets_the_usual_kernels(device):
    """With repeatable ones, torchmetrics would take rows x classes² of memory."""
    modes = []

    class Spy(torchmetrics.classification.MulticlassAccuracy):
        def update(self, output, target):
            modes.append(torch.are_deterministic_algorithms_enabled())
            super().update(output, target)

    lab = small_lab(device, seeded(network), metrics=[Spy(3)])
    lab.stages.insert_after(
        "backward", lambda step: modes.append(torch.get_deterministic_debug_mode())
    )
    fitted(lab, 2)
    assert modes[-3:] == [False, 1, False]
