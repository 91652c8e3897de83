"""Faults to plant and healthy recipes. Each changes a `Setup`, and returns None where it cannot."""

import torch
from torch import nn

import labkit as lk
from tests.benchmarks.diagnosis_setups import WIDTH, Apply

FAULTS = []  # of (code, function, whether it shows before training)


def fault(code, fresh=True):
    return lambda function: FAULTS.append((code, function, fresh)) or function


def weights(module):
    return [p.data for name, p in module.named_parameters() if p.ndim > 1 and "weight" in name]


def stack(depth, activation):
    return [layer for _ in range(depth) for layer in (nn.Linear(WIDTH, WIDTH), activation())]


def using(s, **settings):
    s.settings |= settings
    return s.build()


@fault("non-finite")
def missing_value(s):
    if s.build().x.is_floating_point():
        s.x[300].view(-1)[1] = torch.nan
        return s


@fault("non-finite")
def root_of_a_negative(s):
    s.extra = [nn.Linear(WIDTH, WIDTH), Apply(torch.sqrt)]
    return s.build()


@fault("initial-loss")
def large_last_layer(s):
    s.build().head.weight.data *= 200
    return s


@fault("double-softmax")
def probabilities_as_logits(s):
    if s.build().classes:
        s.model.append(nn.Softmax(-1) if s.classes > 1 else nn.Sigmoid())
        return s


@fault("unscaled-inputs")
def raw_inputs(s):
    if s.build().x.is_floating_point():
        s.x = s.x * 255
        return s


@fault("unscaled-inputs")
def one_raw_feature(s):
    if s.build().x.is_floating_point() and s.x.ndim < 4:
        s.x[..., 0] = s.x[..., 0] * 100 + 1000
        return s


@fault("identical-units")
def constant_weights(s):
    for parameter in s.build().model.parameters():
        parameter.data.fill_(0.05)
    return s


@fault("identical-units")
def zero_weights(s):
    for parameter in s.build().model.parameters():
        parameter.data.zero_()
    return s


@fault("no-gradient")
def detached_body(s):
    s.extra = [Apply(torch.detach)]
    return s.build()


@fault("batch-mixing")
def view_for_transpose(s):
    s.extra = [Apply(lambda x: x.T.reshape(x.shape))]
    return s.build()


@fault("batch-mixing")
def time_first(s):
    owners = [m for m in s.build().model.modules() if getattr(m, "batch_first", False)]
    for module in owners:
        module.batch_first = False
    return s if owners else None


@fault("dead-units")
def negative_biases(s):
    s.extra = stack(1, nn.ReLU)
    s.extra[0].bias.data[3:] = -10
    return s.build()


@fault("saturated-units")
def large_weights_before_tanh(s):
    s.activation, s.extra = nn.Tanh, stack(1, nn.Tanh)
    for weight in weights(s.build().body) + weights(s.extra[0]):
        weight *= 20
    return s


@fault("vanishing-gradients")
def deep_sigmoids(s):
    s.extra = stack(7, nn.Sigmoid)
    return using(s, updater=lk.SGD(0.1))


@fault("exploding-gradients")
def deep_and_large(s):
    s.extra = stack(7, nn.ReLU)
    for layer in s.extra[::2]:
        nn.init.normal_(layer.weight)
    return using(s, updater=lk.SGD(0.01))


@fault("lr-too-high")
def adam_at_one(s):
    return using(s, updater=lk.Adam(1.0))


@fault("lr-too-high")
def sgd_at_twenty(s):
    return using(s, updater=lk.SGD(20.0))


@fault("lr-too-low")
def adam_at_a_millionth(s):
    return using(s, updater=lk.Adam(1e-6))


@fault("lr-too-low")
def timid_sgd(s):
    return using(s, updater=lk.SGD(5e-5))


@fault("penalty-dominates")
def heavy_l2(s):
    return using(s, regularization=lk.L2(2.0))


@fault("penalty-dominates")
def heavy_decay(s):
    return using(s, regularization=lk.WeightDecay(50.0))


class TwoHeads(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.body, self.head, self.other = setup.body, setup.head, nn.Linear(WIDTH, 1)

    def forward(self, x):
        features = self.body(x)
        return {"main": self.head(features), "other": self.other(features)}


def two_outputs(s, scale=1):
    other = s.build().x.flatten(1)[:, -4:].float().mean(1)
    s.model, s.y = TwoHeads(s), {"main": s.y, "other": scale * (other - other.mean()) / other.std()}
    s.settings["loss"] = {"main": s.settings["loss"], "other": "mse"}
    return s


@fault("output-dominates")
def raw_second_target(s):
    return two_outputs(s, 1000)


@fault("overfitting", fresh=False)
def few_noisy_rows(s):
    s.rows, s.steps = 48, 300
    using(s, updater=lk.Adam(1e-2))
    s.y[:12] = s.y[-12:]
    return s


@fault("validation-leak")
def overlapping_split(s):
    s.build().held = slice(-330, -80)
    return s


@fault("class-imbalance")
def rare_class(s):
    if s.build().classes:
        s.y = s.y * (torch.rand(len(s.y)) < 0.06)
        return s


@fault("nothing-to-learn", fresh=False)
def shuffled_targets(s):
    s.y = s.build().y[torch.randperm(len(s.y))]
    return s


def fresh(s):
    s.steps = 0
    return s.build()


def fresh_with_sgd(s):
    s.steps = 0
    return using(s, updater=lk.SGD(0.01))


def just_begun(s):
    s.steps = 25
    return using(s, updater=lk.Adam(1e-3))


def adam(s):
    return s.build()


def plain_sgd(s):
    s.steps = 300
    return using(s, updater=lk.SGD(0.1))


def momentum(s):
    return using(s, updater=lk.SGD(0.03, momentum=0.9), regularization=lk.L2(5e-4))


def batch_norm(s):
    s.norm = True
    return s.build()


def fresh_with_batch_norm(s):
    s.norm = True
    return fresh(s)


def dropout(s):
    s.dropout = 0.3
    return s.build()


def converged(s):
    s.rows, s.steps = 1500, 1200
    return using(s, updater=lk.Adam(lk.schedules.Cosine(5e-3, 1200)))


def warming_up(s):
    s.steps = 10
    return using(s, updater=lk.Adam(lambda iteration, epoch: 3e-3 * min(1, iteration / 500)))


def bold_adam(s):
    s.steps = 300
    return using(s, updater=lk.Adam(2e-2), clip=lk.Clip(norm=1.0))


def decayed_and_averaged(s):
    return using(s, regularization=lk.WeightDecay(0.1), average=lk.Average(0.99))


def frozen_first_layer(s):
    next(s.build().body.parameters()).requires_grad_(False)
    return s


def zero_last_layer(s):
    fresh(s).head.weight.data.zero_()
    return s


def he_initialized(s):
    for weight in weights(fresh(s).model):
        nn.init.kaiming_normal_(weight)
    return s


def noisy_targets(s):
    s.rows = 1500
    s.y = s.build().y.where(torch.rand(len(s.x)) < 0.6, s.y[torch.randperm(len(s.x))])
    return s


HEALTHY = [
    *(fresh, fresh_with_sgd, just_begun, adam, plain_sgd, momentum, batch_norm),
    *(fresh_with_batch_norm, dropout, converged, warming_up, bold_adam, decayed_and_averaged),
    *(frozen_first_layer, zero_last_layer, he_initialized, noisy_targets, two_outputs),
]
