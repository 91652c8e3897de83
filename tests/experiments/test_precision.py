"""Mixed precision against torch's autocast and GradScaler, and a compiled model."""

import pytest
import torch

import labkit as lk
from tests.experiments.test_devices import DEVICES
from tests.helpers import assert_weights, batches, classify, fitted, network, points, refused

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def build(precision, factor=1.0, model=None, **settings):
    data = lk.Data(*points(), batch_size=8, shuffle=False)
    settings |= {"updater": lk.SGD(0.1 / factor, momentum=0.9), "loss_weights": factor}
    return lk.Lab(model or network(), data, loss="crossentropy", precision=precision, **settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "factor"), [("bf16", 1), ("fp16", 1), ("fp16", 200)])
def test_it_trains_as_autocast_and_the_scaler_do(precision, factor, device):
    model, skipped = network().to(device), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1 / factor, momentum=0.9)
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    for x, y in batches(*points(), steps=15):
        optimizer.zero_grad()
        with torch.autocast(device, DTYPES[precision]):
            loss = classify(model, x.to(device), y.to(device)) * factor
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        skipped += scaler.get_scale() < scale
    assert (0 < skipped < 12) == (factor > 1)
    assert_weights(fitted(build(precision, factor, device=device), 15).model, model, 1e-3)


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_inspected_gradients_are_unscaled(micro_batch):
    half, full = build("fp16", micro_batch=micro_batch).step(), build(None).step()
    assert half.outputs["output"].dtype == torch.float16
    assert half.parameters["0.weight"].dtype == torch.float32
    for field in ("gradients", "activation_gradients"):
        got = {name: value.float() for name, value in getattr(half, field).items()}
        torch.testing.assert_close(got, getattr(full, field), rtol=0.02, atol=1e-3)


def test_the_loss_scale_is_rewound_and_saved(tmp_path):
    expected, lab = fitted(build("fp16", 200), 12), fitted(build("fp16", 200), 12)
    lab.rewind(3)
    lab.save(tmp_path / "run")
    loaded = build("fp16", 200)
    loaded.load(tmp_path / "run")
    assert_weights(fitted(loaded, 9).model, expected.model)


def test_a_bad_loss_is_not_taken_for_an_overflow():
    lab = build("fp16")
    lab.data.x[0, 0] = torch.nan
    with refused("row 0", kind=lk.NonFiniteError):
        lab.step()


def test_an_unknown_precision_is_refused():
    with refused("fp8", "bf16"):
        build("fp8")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of torch's own compiler
def test_a_compiled_model_trains_steps_and_rewinds():
    inner = network()
    lab = fitted(build(None, model=torch.compile(inner, backend="aot_eager")), 4)
    lab.advance("backward")
    lab.fit(steps=3, progress=False)
    lab.rewind(6)
    assert_weights(inner, fitted(build(None), 6).model, 1e-6)
