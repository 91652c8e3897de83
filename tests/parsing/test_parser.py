import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from udtools import udeval

import labkit as lk
from labkit.parsing import Parser, Sentence, attachment_scores, beam_search, write_conllu

FIXTURE = Path(__file__).with_name("parser-v1.safetensors")
TAGGED = [("She", "PRON"), ("ate", "VERB"), ("the", "DET"), ("pear", "NOUN"), (".", "PUNCT")]


def test_the_network_is_a_plain_one_over_concatenated_embeddings(parser, treebank):
    network, sentences = parser.double().eval().network, treebank.dev[:3]
    inputs = parser.encode(sentences)
    task, (first, second) = parser.task(**inputs), network.hidden
    states, gold = task.start.copy(), np.array([parser.gold(s)[:9] for s in sentences])
    for actions in gold.T:
        states = parser.system.apply(states, actions)
    features = parser.system.features(states)

    def embedded(row):
        parts = []
        for position in features[row, :20]:
            for name in ("words", "tags"):
                number = inputs[name][row, position - 1] if position > 0 else position + 1
                parts.append(getattr(network, name).weight[number])
        return torch.cat([*parts, *network.labels.weight[features[row, 20:] + 1]])

    weights = [w.transpose(0, 1).flatten(0, 1) for w in (first.token_weight, first.label_weight)]
    x = torch.stack([embedded(row) for row in range(3)])
    assert x.shape == (3, 20 * (64 + 32) + 12 * 32)
    expected = network.actions(second((x @ torch.cat(weights) + first.bias).relu()).relu())
    found = task.score(features, np.arange(3))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [*parser.parameters()]) for y in (found, expected))
    )


def test_search_and_scoring_see_the_same_dropout(parser, treebank):
    gold, inputs = [parser.gold(s) for s in treebank.dev], parser.encode(treebank.dev)
    beam = beam_search(parser.task(**inputs), 4, gold=gold)
    scores, segments = beam.path_scores().detach(), beam.segments
    searched = np.where(segments.paths >= 0, beam.nodes.score[segments.paths], -np.inf)
    np.testing.assert_allclose(scores[segments.sentence, segments.number], searched, atol=1e-5)
    again = beam_search(parser.task(**inputs), 4, gold=gold).path_scores()
    assert not torch.equal(again[:, 0], scores[:, 0])


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("width", [1, 2, 50])
def test_every_parse_is_a_tree_with_one_root_however_it_is_batched(parser, width, is_global):
    parser.double().is_global.fill_(is_global)
    sentences = [Sentence(["zebra"] * n, (["NOUN", "VERB", "?"] * n)[:n]) for n in (9, 1, 40, 2, 3)]
    parses = parser.parse_all(sentences, width=width)
    assert parses == [parser.parse(sentence, width=width) for sentence in sentences]
    for parse, sentence in zip(parses, sentences):
        assert parse.words == sentence.words and parse.heads.count(0) == 1
        words = range(1, len(parse) + 1)
        for _ in parse.words:
            words = [parse.heads[word - 1] for word in words if word]
        assert not any(words)
        assert len(parser.actions(sentence, width=width)) == 2 * len(sentence)


def test_parsing_changes_nothing(parser):
    before = torch.get_rng_state()
    assert parser.parse(TAGGED) == parser.parse(iter(TAGGED))
    assert parser.parse_all([]) == []
    assert torch.equal(before, torch.get_rng_state())
    assert all(module.training for module in parser.modules())


def official_scores(predicted, gold, folder):
    loaded = []
    for sentences in (gold, predicted):
        write_conllu(sentences, folder / "scored")
        text = (folder / "scored").read_text(encoding="utf-8")
        loaded.append(udeval.load_conllu(io.StringIO(text), "scored", {}))
    scores = udeval.evaluate(*loaded)
    return {"uas": scores["UAS"].f1, "las": scores["LAS"].f1}


@pytest.mark.parametrize("name", [None, "en_ewt", "la_circse"])
def test_scores_agree_with_the_official_scorer(name, treebank, tmp_path):
    gold = treebank.train
    if name:
        path = Path(os.environ.get("LABKIT_DATA", ""), "ud", name, f"{name}-ud-dev.conllu")
        if not path.is_file():
            pytest.skip("needs the treebanks in LABKIT_DATA")
        gold = lk.parsing.read_conllu(path)[:300]
    parses = Parser.load(FIXTURE).parse_all(gold, width=2)
    parses[0] = gold[0].with_tree(gold[0].heads, [f"{label}:sub" for label in gold[0].labels])
    parses[1] = gold[1].with_tree(gold[1].heads, ["dep"] * len(gold[1]))
    scores = attachment_scores(parses, gold)
    assert 0 < scores["las"] < scores["uas"] < 1
    assert scores == pytest.approx(official_scores(parses, gold, tmp_path))


def test_scoring_refuses_lists_that_do_not_match(treebank):
    with pytest.raises(ValueError, match="2 parses for 3"):
        attachment_scores(treebank.dev[:2], treebank.dev[:3])
    with pytest.raises(ValueError, match="same order"):
        attachment_scores(treebank.dev[:1], treebank.dev[1:2])
    with pytest.raises(ValueError, match="has no tree"):
        attachment_scores(*[[Sentence(["a"], ["X"])]] * 2)


def test_a_saved_parser_comes_back_whole_and_can_train(parser, treebank, tmp_path):
    parser.is_global.fill_(True)
    parser.save(tmp_path / "parser")
    before = torch.get_rng_state()
    loaded = Parser.load(tmp_path / "parser")
    assert torch.equal(before, torch.get_rng_state())
    torch.testing.assert_close(loaded.state_dict(), parser.state_dict(), rtol=0, atol=0)
    assert loaded.vocabulary == parser.vocabulary
    assert loaded.parse_all(treebank.dev) == parser.parse_all(treebank.dev)
    labs = [lk.parsing.global_lab(each, treebank) for each in (parser, loaded)]
    assert torch.equal(*(lab.step().changes["model.network.words.weight"] for lab in labs))


def test_a_file_of_version_1_still_parses():
    parse = Parser.load(FIXTURE).parse(TAGGED)
    assert parse.heads == (2, 0, 4, 2, 2)
    assert parse.labels == ("nsubj", "root", "det", "obj", "punct")


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(FileNotFoundError):
        Parser.load(path)
    for write in (
        lambda: path.write_bytes(FIXTURE.read_bytes()[:-10]),
        lambda: torch.save({}, path),
        lambda: save_file({"weight": torch.ones(1)}, path),
    ):
        write()
        with pytest.raises(ValueError, match="not written by Parser.save"):
            Parser.load(path)
    with safe_open(FIXTURE, "pt") as file:
        header = json.loads(file.metadata()["labkit.parser"])
    save_file(load_file(FIXTURE), path, {"labkit.parser": json.dumps(header | {"version": 2})})
    with pytest.raises(ValueError, match="version 2.*Upgrade"):
        Parser.load(path)


@pytest.mark.parametrize("sentence", ["She ate", ["it", "is"], [TAGGED]])
def test_what_is_not_a_tagged_sentence_is_refused(parser, sentence):
    with pytest.raises(TypeError, match="pairs such as"):
        parser.parse(sentence)


def test_another_tag_set_gets_a_warning(parser):
    with pytest.warns(UserWarning, match="'PRP'.*ADJ, ADP"):
        parser.parse([("She", "PRP"), ("ate", "VBD")])


def test_bad_parsers_are_refused(treebank):
    for arguments, message in [
        ({"sentences": treebank}, "treebank.train"),
        ({"sentences": [Sentence(["a"], ["X"])]}, "has no tree"),
        ({"sentences": treebank.train, "hidden": []}, "layer widths"),
        ({"sentences": treebank.train, "dropout": 1}, "below 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            Parser(**arguments)
