"""The model stays the user's, and what the user does to it between calls is followed."""

import copy
import gc
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import labkit as lk
from tests.helpers import (
    assert_same_run,
    assert_values,
    assert_weights,
    batches,
    fitted,
    network,
    noisy_lab,
    noisy_network,
    plain_lab,
    points,
    refused,
    seeded,
    train_by_hand,
    weights_lab,
    weights_of,
)


def hooks(model):
    found = [weight._backward_hooks for weight in model.parameters()]
    for module in model.modules():
        found += [value for name, value in vars(module).items() if name.endswith("hooks")]
    return [hook for hook in found if hook]


def test_parameters_keep_their_identity_and_storage_and_no_hook_stays(tmp_path):
    model = noisy_network()
    before = [(id(weight), weight.data_ptr()) for weight in model.parameters()]
    lab = fitted(noisy_lab(model), 4)
    lab.save(tmp_path / "run.labkit")
    lab.evaluate()
    lab.rewind(2)
    lab.load(tmp_path / "run.labkit")
    for stage in ("forward", "backward", "average"):
        lab.advance(stage)
        assert not hooks(model)
    assert [(id(weight), weight.data_ptr()) for weight in model.parameters()] == before
    assert all(weight.grad is None for weight in model.parameters())
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert_weights(pickle.loads(pickle.dumps(model)), model)


def test_the_users_own_gradients_are_neither_used_nor_changed():
    lab = plain_lab()
    for weight in lab.model.parameters():
        weight.grad = torch.ones_like(weight)
    assert_weights(fitted(lab, 2).model, fitted(plain_lab(), 2).model)
    assert all((weight.grad == 1).all() for weight in lab.model.parameters())


@pytest.mark.parametrize("between", [nn.Module.zero_grad, nn.Module.double, nn.Module.eval])
def test_training_goes_on_after(between):
    lab = weights_lab(w=torch.tensor([1.0]))
    assert_values(fitted(lab, 1).model.w, [0.8], 1e-6)
    between(lab.model)
    assert_values(fitted(lab, 1).model.w, [0.64], 1e-6)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_lab_first_evaluated_without_gradients_still_trains(context):
    lab = plain_lab()
    with context():
        lab.evaluate(lab.data)
    assert_weights(fitted(lab, 2).model, fitted(plain_lab(), 2).model)


def new_head(model):
    model[2] = seeded(lambda: nn.Linear(5, 3, dtype=torch.float64), 7)


def wider(model):
    model[0], model[2] = seeded(lambda: [nn.Linear(4, 9).double(), nn.Linear(9, 3).double()])


def new_data(model):
    model[0].weight.data = torch.ones(5, 4, dtype=torch.float64)


CHANGES = {
    "load": lambda model: model.load_state_dict(network(torch.float64, 3).state_dict()),
    "load by assignment": lambda model: model.load_state_dict(
        network(torch.float64, 3).state_dict(), assign=True
    ),
    "write to data": lambda model: model[0].weight.data.mul_(0.5),
    "assign data": new_data,
    "freeze": lambda model: model[0].requires_grad_(False),
    "replace a layer": new_head,
    "resize": wider,
    "add a layer": lambda model: model.append(seeded(lambda: nn.Linear(3, 3)).double()),
    "swap an activation": lambda model: model.__setitem__(1, nn.ReLU()),
}


@pytest.mark.parametrize("from_callback", [False, True], ids=["between calls", "in a callback"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, from_callback):
    feed, model = batches(*points(dtype=torch.float64), steps=6), network(torch.float64)
    train_by_hand(model, optim.SGD(model.parameters(), 0.1), feed[:4])
    CHANGES[change](model)
    train_by_hand(model, optim.SGD(model.parameters(), 0.1), feed[4:])

    lab = plain_lab(average=lk.Average())
    if from_callback:
        lab.every(lambda lab: CHANGES[change](lab.model), steps=4)
        fitted(lab, 6)
    else:
        CHANGES[change](fitted(lab, 4).model)
        fitted(lab, 2)
    assert_weights(lab.model, model, 1e-12)

    end = weights_of(lab.model)
    lab.rewind(5)
    assert_weights(fitted(lab, 1).model, end)


def test_a_layer_frozen_for_a_while_takes_up_its_own_state_again():
    feed, model = batches(*points(dtype=torch.float64), steps=9), network(torch.float64)
    optimizer, lab = optim.Adam(model.parameters(), 0.01), plain_lab(updater=lk.Adam(0.01))
    for phase, trains in enumerate([True, False, True]):
        model[0].requires_grad_(trains)
        lab.model[0].requires_grad_(trains)
        train_by_hand(model, optimizer, feed[3 * phase : 3 * phase + 3])
        assert_weights(fitted(lab, 3).model, model, 1e-12)
    end = weights_of(lab.model)
    lab.rewind(0)
    lab.rewind(9)
    assert_weights(lab.model, end)


def test_set_mends_settings_that_no_longer_fit_the_model():
    lab = plain_lab(updater={"2.*": lk.SGD(0.1)}, model=frozen_trunk())
    expected = fitted(plain_lab(frozen_trunk()), 2)
    for each in (fitted(lab, 2), expected):
        each.model.requires_grad_(True)
    with refused("0.weight"):
        lab.step()
    lab.set(updater=lk.SGD(0.1))
    assert_same_run(fitted(lab, 2), fitted(expected, 2))


def frozen_trunk():
    model = network(torch.float64)
    model[0].requires_grad_(False)
    return model


def test_a_cast_keeps_the_updaters_state_and_the_data_follows():
    lab = fitted(plain_lab(updater=lk.Adam(0.01)), 3)
    lab.model.float()
    expected = fitted(plain_lab(updater=lk.Adam(0.01)), 6).model.float()
    assert_weights(fitted(lab, 3).model, expected, 1e-5)


def test_weights_loaded_before_the_first_step_are_where_the_average_starts():
    lab = noisy_lab(noisy_network(seed=5))
    lab.model.load_state_dict(noisy_network().state_dict())
    assert_same_run(fitted(lab, 2), fitted(noisy_lab(), 2))


def test_predict_does_not_cut_a_long_sample_that_has_no_batch_axis():
    model, sample = nn.Linear(784, 2), torch.ones(784)
    lab = lk.Lab(model, lk.Data(torch.ones(3, 784), torch.ones(3, 2)), loss="mse")
    assert torch.equal(lab.predict(sample), model(sample))


def modes(model):
    return [module.training for module in model.modules()]


def test_a_model_wholly_in_eval_mode_trains_in_train_mode_and_is_put_back():
    lab = fitted(noisy_lab(noisy_network().eval()), 4)
    assert_weights(lab.model, fitted(noisy_lab(), 4).model)
    assert not any(modes(lab.model))
    lab.advance("forward")
    assert not any(modes(lab.model))


def test_a_submodule_put_in_eval_mode_stays_so():
    model = noisy_network()
    model[1].eval()
    before = modes(model)
    lab = fitted(noisy_lab(model), 4)
    lab.evaluate()
    assert modes(model) == before and model[1].num_batches_tracked == 0


def test_predict_is_the_model_in_eval_mode_without_a_graph():
    lab, (x, _) = fitted(noisy_lab(average=None), 2), points(50)
    outputs = lab.predict(x.double().numpy())
    torch.testing.assert_close(outputs, copy.deepcopy(lab.model).eval()(x))
    assert not outputs.requires_grad and all(modes(lab.model))


def test_a_failed_prediction_puts_back_the_modes_and_the_live_weights():
    lab = fitted(noisy_lab(), 2)
    before = weights_of(lab.model)
    with pytest.raises((RuntimeError, ValueError)):
        lab.predict(torch.zeros(2, 9))
    assert_weights(lab.model, before)
    assert all(modes(lab.model))


def test_nothing_keeps_a_dropped_lab_or_its_model_alive():
    lab = fitted(noisy_lab(), 4)
    lab.advance("backward")
    references = [weakref.ref(lab), weakref.ref(lab.model)]
    del lab
    gc.collect()
    assert [reference() for reference in references] == [None, None]
