"""Any module that trains under `torch.optim` trains to the same numbers here."""

import warnings

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import labkit as lk
from tests.helpers import (
    assert_values,
    assert_weights,
    batches,
    fitted,
    network,
    plain_lab,
    points,
    seeded,
    tensor,
    train_by_hand,
    weights_lab,
    weights_of,
)


class Custom(nn.Module):
    """The given parts, with `run(self, x)` as the forward pass."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    return model


def strided():
    model = network()
    model[0].weight = nn.Parameter(torch.randn(4, 5).T)
    return model


def channels_last():
    layers = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 1), nn.Conv2d(2, 3, 2), nn.Flatten()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def with_head(run, **parts):
    return lambda: Custom(run, head=nn.Linear(4, 3), **{k: make() for k, make in parts.items()})


def square():
    return nn.Linear(4, 4)


def count_calls(model, x):
    model.calls = model.calls + 1  # a new tensor each time, not a write in place
    return model.head(x) / model.calls


def counting():
    model = Custom(count_calls, head=nn.Linear(4, 3))
    model.register_buffer("calls", torch.zeros(()))
    return model


def with_graph(convert):
    def build():
        model = Custom(lambda m, x: m.head((m.edges @ x.T).T), head=nn.Linear(4, 3))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls the compressed layouts a beta
            model.register_buffer("edges", convert(torch.eye(4).roll(1, 0)))
        return model

    return build


def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated it
        return torch.jit.script(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))


def slope(model, x):
    """As a physics-informed network does, it differentiates with respect to its input."""
    height = model.a(x.requires_grad_()).tanh().sum()
    return model.head(torch.autograd.grad(height, x, create_graph=True)[0])


MODELS = {
    "sparse buffer": with_graph(torch.Tensor.to_sparse),
    "compressed sparse buffer": with_graph(torch.Tensor.to_sparse_csr),
    "scripted": scripted,
    "traced by fx": lambda: torch.fx.symbolic_trace(network()),
    "data parallel": lambda: nn.DataParallel(network()),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5),
    "differentiates inside": with_head(slope, a=square),
    "attention": with_head(
        lambda m, x: m.head(m.block(x.view(-1, 2, 2)).flatten(1)),
        block=lambda: nn.TransformerEncoderLayer(2, 2, 3, 0.0, batch_first=True),
    ),
    "tied weights": tied,
    "transposed storage": strided,
    "channels last": channels_last,
    "reassigned buffer": counting,
    "layer used twice": with_head(lambda m, x: m.head(m.a(m.a(x))), a=square),
    "never used": with_head(lambda m, x: m.head(x), a=square),
    "sometimes used": with_head(lambda m, x: m.head(m.a(x) if len(x) < 8 else x), a=square),
    "scalar and empty": with_head(
        lambda m, x: m.head(x) * m.gain + m.empty.sum(),
        gain=lambda: nn.Parameter(torch.ones(())),
        empty=lambda: nn.Parameter(torch.ones(0)),
    ),
    "integer parameter": with_head(
        lambda m, x: m.head(x[:, m.order]),
        order=lambda: nn.Parameter(torch.tensor([3, 1, 0, 2]), requires_grad=False),
    ),
    "complex": with_head(
        lambda m, x: m.head((x * m.turn).abs()),
        turn=lambda: nn.Parameter(torch.randn(4, dtype=torch.complex128)),
    ),
    "in-place activation": lambda: nn.Sequential(square(), nn.ReLU(inplace=True), nn.Linear(4, 3)),
    "in-place on the input": with_head(lambda m, x: m.head(x.mul_(2))),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "lstm": with_head(
        lambda m, x: m.head(m.lstm(x[..., None])[0][:, -1]),
        lstm=lambda: nn.LSTM(1, 2, 2, batch_first=True, bidirectional=True),
    ),
    "embedding with max_norm": with_head(
        lambda m, x: m.head(m.table(x.argmax(1))), table=lambda: nn.Embedding(4, 4, max_norm=1.0)
    ),
    "checkpointed": with_head(
        lambda m, x: m.head(checkpoint(m.a, x, use_reentrant=False)), a=square
    ),
    "checkpointed, reentrant": with_head(
        lambda m, x: checkpoint(m.head, m.a(x), use_reentrant=True), a=square
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")  # torch's, on checkpoints in evaluation
@pytest.mark.parametrize("inspected", [False, True], ids=["fit", "step"])
@pytest.mark.parametrize("name", MODELS)
def test_it_trains_as_under_torch_and_travels(name, inspected, tmp_path):
    theirs, ours = (seeded(MODELS[name]).double() for _ in range(2))
    layout = [(weight.data_ptr(), weight.stride()) for weight in ours.parameters()]
    feed = [(x.clone(), y) for x, y in batches(*points(dtype=torch.float64), steps=7)]
    train_by_hand(theirs, optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1), feed)

    lab = plain_lab(ours, updater=lk.Adam(0.01), regularization=lk.WeightDecay(0.1, on="*"))
    if inspected:
        lab.watch("average", lambda step: None)
    assert_weights(fitted(lab, 7).model, theirs, 1e-9)

    end = weights_of(ours)
    lab.rewind(2)
    lab.evaluate(lab.data)
    lab.save(tmp_path / "run.labkit")
    loaded = plain_lab(seeded(MODELS[name], 1).double())
    loaded.load(tmp_path / "run.labkit")
    for each in (lab.fork(), loaded, lab):
        assert_weights(fitted(each, 5).model, end)
    assert [(weight.data_ptr(), weight.stride()) for weight in ours.parameters()] == layout


def test_a_hook_on_a_parameter_shapes_its_gradient():
    lab = weights_lab(w=tensor([1.0]))
    lab.model.w.register_hook(lambda gradient: 3 * gradient)
    assert_values(fitted(lab, 1).model.w, [0.4])


def test_a_sparse_gradient_is_summed_before_its_norm_is_taken():
    model = nn.Embedding(3, 1, sparse=True)
    data = lk.Data(torch.tensor([1, 1]), torch.zeros(2, 1))
    lab = lk.Lab(
        model, data, loss=lambda output, target: output, reduction="sum", clip=lk.Clip(norm=1)
    )
    step = lab.step()
    assert step.gradients["weight"].flatten().tolist() == [0, 2, 0]
    assert step.clipped["weight"].flatten().tolist() == [0, 1, 0]


def test_a_lazy_model_is_built_at_its_first_step_and_rewinds():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    lab = lk.Lab(model, lk.Data(*points(), batch_size=8), loss="crossentropy", average=lk.Average())
    end = weights_of(fitted(lab, 4).model)
    assert end["1.num_batches_tracked"] == 4
    lab.rewind(0)
    assert_weights(fitted(lab, 4).model, end)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_parameters_get_float32_state_and_averages(dtype):
    lab = weights_lab(lk.Adam(), average=lk.Average(), w=torch.zeros(2, dtype=dtype))
    step = lab.step()
    assert step.updates["w"].tolist() == [0, 0]
    assert step.averages["w"].dtype == torch.float32
    state = [value for value in step.updater_state["w"].values() if torch.is_tensor(value)]
    assert {value.dtype for value in state} == {torch.float32}
    assert lab.model.w.dtype == dtype and lab.model.w.tolist() == [0, 0]


def test_parameters_of_two_dtypes_form_two_blocks_and_one_norm():
    lab = weights_lab(lk.SGD(1.0), clip=lk.Clip(norm=1), a=torch.tensor([3.0]), b=tensor([4.0]))
    fitted(lab, 1)
    assert len(lab.blocks) == 2
    assert_values([lab.model.a.item(), lab.model.b.item()], [2.4, 3.2], 1e-6)


def test_batch_norm_with_a_last_batch_of_one_trains_or_says_why_before_the_first_step():
    model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
    before, (x, y) = weights_of(model), points(5)
    try:
        lab = lk.Lab(model, lk.Data(x, y, batch_size=4), loss="crossentropy")
        lab.fit(epochs=2, progress=False)
    except ValueError as error:
        assert "BatchNorm1d" in str(error) and "batch_size" in str(error)
        assert_weights(model, before)
    lab = lk.Lab(model, lk.Data(x, y, batch_size=5), loss="crossentropy")
    loss = lab.evaluate(lk.Data(x, y, batch_size=4))["loss"]
    assert_values(loss, nn.functional.cross_entropy(model.eval()(x), y), 1e-6)


def test_bare_tensors_train_as_a_model():
    weight, bias = tensor([[1.0]]), tensor([0.0])
    model = lk.Model(lambda x, W, b: lk.keep("h", x @ W) + b, W=weight, b=bias)
    data = lk.Data(tensor([[2.0]]), tensor([[5.0]]))
    step = lk.Lab(model, data, loss="mse", updater=lk.SGD(0.1)).step()
    assert_values(step.activations["h"], [[2]])
    assert_values(step.activation_gradients["h"], [[-6]])
    assert_values([model.W.item(), model.b.item()], [2.2, 0.6])


def test_keep_does_nothing_outside_a_lab():
    value = torch.ones(2)
    assert lk.keep("h", value) is value
