import copy
import itertools
import math

import pytest
import torch

import labkit as lk
from labkit.parsing import (
    Parser,
    Sentence,
    SentenceData,
    Tagger,
    Treebank,
    global_lab,
    label_bias,
    local_lab,
    syntaxnet,
    trained,
)

both = pytest.mark.parametrize("build", [local_lab, global_lab])


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_label_bias_holds_the_local_model_at_ln_2():
    data = label_bias()
    lab = local_lab(Tagger(data.train), data, updater=lk.Adam(0.3))
    lab.fit(epochs=100, progress=False)
    assert lab.history.steps["sentence_loss"].min() >= math.log(2) - 1e-6
    assert math.log(2) - 1e-6 <= lab.evaluate()["sentence_loss"] < math.log(2) + 0.01
    assert trained(lab).evaluate(data.train, width=1)["tag_accuracy"] < 1


def test_the_global_model_escapes_label_bias():
    data = label_bias()
    tagger = Tagger(data.train)
    lab = global_lab(tagger, data, width=125)
    lab.fit(epochs=60, progress=False)

    def likelihood(sentence):  # by brute force, from the table itself
        words = [tagger.words.index(word) for word in sentence.words]
        paths = list(itertools.product(range(5), repeat=3))
        scores = torch.stack([tagger.table[words, [-1, *p[:2]], list(p)].sum() for p in paths])
        return scores.log_softmax(0)[paths.index(tuple(tagger.gold(sentence)))].item()

    exact = -sum(map(likelihood, data.train)) / 2
    assert exact < 0.05
    assert lab.evaluate(averaged=False)["loss"] == pytest.approx(exact, abs=1e-5)
    assert [tagger.tag(s.words) for s in data.train] == [list(s.tags) for s in data.train]


def test_a_parser_learns_and_global_training_sees_past_its_window():
    treebank = lk.datasets.treebank()
    torch.manual_seed(0)
    lab = local_lab(Parser(treebank.train, hidden=32, dropout=0.1), treebank, updater=lk.Adam(0.01))
    lab.fit(epochs=5, progress=False)
    local = trained(lab)
    assert lab.evaluate()["las"] == local.evaluate(treebank.dev, width=1)["las"] > 0.9
    lab = global_lab(trained(lab), treebank, updater=lk.Adam(5e-3))
    lab.fit(epochs=2, progress=False)
    assert trained(lab).is_global and not local.is_global
    scores = [parser.evaluate(treebank.test, width=8)["uas"] for parser in (local, trained(lab))]
    assert scores[1] > scores[0] + 0.005


@both
def test_a_lab_trains_as_a_plain_loop_does(build, treebank):
    torch.manual_seed(0)
    parser = Parser(treebank.train, hidden=8, dropout=0).double()
    lab = build(copy.deepcopy(parser), treebank, updater=lk.Adam(0.01), regularization=())
    optimizer = torch.optim.Adam(parser.parameters(), 0.01)
    for _ in range(3):
        step = lab.step()
        sentences = [treebank.train[row] for row in step.indices]
        task, gold = parser.task(**parser.encode(sentences)), list(map(parser.gold, sentences))
        if build is local_lab:
            logs = lk.parsing.gold_scores(task, gold).log_softmax(-1)
            loss = -torch.cat([each[range(len(a)), a] for each, a in zip(logs, gold)]).mean()
        else:
            beam = lk.parsing.beam_search(task, 8, gold=gold)
            loss = lk.parsing.global_loss(beam.path_scores()).sum() / len(gold)
            assert step.activations["alive_steps"].tolist() == beam.alive_steps.tolist()
        assert step.loss.item() == pytest.approx(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@both
def test_stepping_rewinding_and_saving_change_nothing(build, parser, treebank, tmp_path):
    fitted, stepped, resumed = (
        build(copy.deepcopy(parser), treebank, batch_size=16) for _ in range(3)
    )
    fitted.fit(steps=5, progress=False)
    for _ in range(4):
        stepped.advance("backward")
        stepped.step()
    stepped.rewind(0)
    assert_same(stepped.model.model, parser)
    stepped.rewind(2)
    stepped.evaluate()
    stepped.save(tmp_path / "lab")
    resumed.load(tmp_path / "lab")
    for lab in (stepped.fork(), stepped, resumed):
        lab.fit(steps=3, progress=False)
        assert_same(lab.model, fitted.model)
        assert_same(trained(lab), trained(fitted))


@both
def test_micro_batches_give_the_same_step(build, treebank):
    torch.manual_seed(0)
    parser = Parser(treebank.train, hidden=8, dropout=0).double()
    whole, split = (
        build(copy.deepcopy(parser), treebank, micro_batch=size).step() for size in (None, 5)
    )
    torch.testing.assert_close(dict(whole.gradients), dict(split.gradients))
    assert whole.metrics == pytest.approx(split.metrics)


@both
def test_a_parser_in_eval_mode_still_trains_with_dropout(build, parser, treebank):
    labs = [build(each, treebank) for each in (copy.deepcopy(parser).eval(), parser)]
    assert labs[0].step().loss == labs[1].step().loss


def test_alive_steps_are_reported_per_epoch(parser, treebank):
    lab, seen = global_lab(parser, treebank), []
    lab.watch("forward", lambda step: seen.extend(step.activations["alive_steps"].tolist()))
    lab.fit(epochs=1, progress=False)
    epoch = lab.history.epochs.iloc[0]
    assert len(seen) == 48 and epoch["alive_steps"] == pytest.approx(sum(seen) / 48)
    assert {"val_alive_steps", "val_uas", "val_las"} <= set(epoch.index)


@both
def test_the_syntaxnet_preset(build, parser, treebank):
    lab = build(parser, treebank, **syntaxnet())
    before = {name: value.detach().clone() for name, value in lab.model.named_parameters()}
    step = lab.step()
    for name, value in before.items():
        penalty = 1e-4 * value * (".hidden." in name)
        torch.testing.assert_close(step.changes[name], -0.1 * (step.clipped[name] + penalty))
    assert torch.cat([g.flatten() for g in step.clipped.values()]).norm() < 1.001
    assert sum(".hidden." in name for name in before) == 5
    updater = syntaxnet()["updater"]
    assert updater.options["momentum"] == 0.9
    assert [updater.lr(i, 0) for i in (3999, 8000)] == pytest.approx([0.1, 0.1 * 0.96**2])


def test_only_some_parameters_can_be_trained(parser, treebank):
    before = copy.deepcopy(parser).network.state_dict()
    global_lab(parser, treebank, train_only="*.actions.*").step()
    changed = [k for k, v in parser.network.state_dict().items() if not torch.equal(v, before[k])]
    assert changed == ["actions.weight", "actions.bias"]


@pytest.mark.parametrize(("crossing", "rows"), [("lift", 49), ("skip", 48)])
def test_crossing_arcs_are_counted_and_always_scored(parser, treebank, crossing, rows):
    crossed = Sentence(["a", "b", "c"], ["DET"] * 3, [3, 0, 2], ["det", "root", "unseen"])
    lab = local_lab(parser, Treebank([crossed, *treebank.train], [crossed]), crossing=crossing)
    assert (len(lab.data), lab.data.non_projective) == (rows, 1)
    assert "1 non-projective" in repr(lab.data)
    assert lab.data.validation.sentences == [crossed]
    assert lab.evaluate()["uas"] == parser.evaluate([crossed], width=1)["uas"] < 1


def test_other_sentences_can_be_evaluated(parser, treebank):
    data = SentenceData(parser, treebank.test).take([1, 5])
    scores = global_lab(parser, treebank, width=3).evaluate(data)
    assert scores["uas"] == parser.evaluate([treebank.test[1], treebank.test[5]], width=3)["uas"]


def test_a_diverged_parser_stops_the_lab(parser, treebank):
    lab = global_lab(parser, treebank)
    lab.step()
    parser.network.actions.bias.data[0] = math.nan
    with pytest.raises(lk.NonFiniteError):
        lab.step()


def test_bad_labs_are_refused(parser, treebank):
    with pytest.raises(ValueError, match="learns nothing"):
        global_lab(parser, treebank, width=1)
    with pytest.raises(TypeError, match=r"Treebank\(train, dev\)"):
        local_lab(parser, treebank.train)
    with pytest.raises(TypeError, match="a Parser or a Tagger"):
        local_lab(treebank, parser)
    with pytest.raises(ValueError, match="'lift' or 'skip'"):
        local_lab(parser, treebank, crossing="drop")
    with pytest.raises(TypeError, match="local_lab"):
        trained(parser)


@pytest.mark.parametrize(
    "build, name, best",
    [
        (local_lab, "val_uas", max),
        (local_lab, "val_las", max),
        (local_lab, "val_sentence_loss", min),
        (global_lab, "val_uas", max),
        (global_lab, "val_alive_steps", max),
    ],
)
def test_early_stopping_knows_the_direction_of_each_metric(parser, treebank, build, name, best):
    lab = build(parser, treebank, batch_size=8, updater=lk.Adam(0.01), average=None)
    lab.every(lk.EarlyStopping(name, patience=5), epochs=1)
    lab.fit(epochs=3, progress=False)  # a guess from the name would warn, which fails the test
    values = lab.history.epoch_values(name)
    assert min(values) < max(values)
    assert lab.evaluate()[name.removeprefix("val_")] == pytest.approx(best(values))
