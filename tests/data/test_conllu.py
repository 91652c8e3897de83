import io
import itertools
import os
from pathlib import Path

import conllu
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from udtools import Validator

import labkit as lk
from labkit.data.conllu import Sentence, read_conllu, write_conllu

TEXT = """\
# newdoc
# a remark with no equals sign
# text = Don't pay 10 000 €
1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	VB	Mood=Imp	3	aux	3:aux	_
2	n't	not	PART	RB	_	3	advmod	3:advmod	_
3	pay	pay	VERB	VB	_	0	root	0:root	_
3.1	pay	pay	VERB	VB	_	_	_	3:conj	CopyOf=3
4	10  000	10 000	NUM	CD	_	5	nummod:gov	5:nummod	Note=a=b|Note=c
5	€	€	SYM	$	_	3	obj	3:obj	_

1	#	#	SYM	_	_	0	root	_	_
2	_	_	PUNCT	_	_	1	punct	_	_

"""


def read(tmp_path, content):
    path = tmp_path / "sample.conllu"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_conllu(path)


def line(word, head):
    return f"{word}\tw\t_\tX\t_\t_\t{head}\tdep\t_\t_\n"


def test_ranges_and_empty_nodes_are_not_words(tmp_path):
    first, second = read(tmp_path, TEXT)
    assert (len(first), len(second)) == (5, 2)
    assert first.words == ("Do", "n't", "pay", "10  000", "€")
    assert first.tags == ("AUX", "PART", "VERB", "NUM", "SYM")
    assert first.heads == (3, 3, 0, 5, 3)
    assert first.labels == ("aux", "advmod", "root", "nummod:gov", "obj")
    assert first.comments[1] == "# a remark with no equals sign"
    assert second.words == ("#", "_")


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\ufeff" + TEXT,
        TEXT.encode("utf-16"),
        TEXT[:-1],
        TEXT[:-2],
        "\n" + TEXT.replace("\n\n", "\n \t\n\n"),
        TEXT.replace("\n\n1", "\n\n\ufeff1"),
        TEXT.replace("_\n", "_ \t\n"),
    ],
    ids="plain crlf cr mark utf-16 no-blank no-newline blanks joined trailing".split(),
)
def test_however_it_was_saved_it_is_written_back_whole(tmp_path, content):
    write_conllu(read(tmp_path, content), tmp_path / "again.conllu")
    assert (tmp_path / "again.conllu").read_bytes() == TEXT.encode()


@pytest.mark.parametrize(
    ("lines", "number", "message"),
    [
        (line(1, 0) + line(2, 3) + line(3, 2), 5, "cycle, 2 -> 3 -> 2"),
        (line(1, 1), 4, "cycle, 1 -> 1"),
        (line(1, 0) + line(2, 3), 5, "out of the range 0 to 2"),
        (line(1, 0) + line(2, -1), 5, "out of the range"),
        (line(1, 0) + line(2, 0), 5, "one root"),
        (line(1, 0) + line(2, "_"), 5, "no head"),
        (line(1, "x"), 4, "not a word's number"),
        (line("x", 0), 4, "ID 'x'"),
        (line(1, 0) + line(3, 1), 5, "where 2 is due"),
        (line(1, 0) + line(1, 0), 5, "blank line"),
        (line(1, 0) + "2\tw\t_\tX\t_\t_\t1\tdep\n", 5, "has 8"),
        (line(1, 0).replace("\t", " "), 4, "has 1"),
        (line(1, 0).replace("w", ""), 4, "FORM is empty"),
        (line("1-2", "_"), 4, "no word"),
        (line(1, 0).replace("w", "é"), 4, "not UTF-8"),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_fault_names_the_file_and_the_line(tmp_path, lines, number, message, end):
    content = f"{line(1, 0)}\n# comment\n{lines}".replace("\n", end).encode("latin-1")
    with pytest.raises(ValueError, match=rf"sample\.conllu, line {number}: .*{message}"):
        read(tmp_path, content)


def test_an_unparsed_file_takes_a_tree_and_keeps_the_rest(tmp_path):
    (sentence,) = read(tmp_path, "# id = 1\n1\tWent\tgo\tVERB\t_\t_\t_\t_\t_\tA=b\n")
    assert sentence.heads is None and sentence.labels is None
    write_conllu([sentence.with_tree([0], ["root"])], tmp_path / "parsed")
    assert (tmp_path / "parsed").read_text() == (
        "# id = 1\n1\tWent\tgo\tVERB\t_\t_\t0\troot\t_\tA=b\n\n"
    )


def test_an_empty_file_has_no_sentences(tmp_path):
    assert read(tmp_path, "") == read(tmp_path, "# nothing yet\n") == []


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\t\r\n"), min_size=1)))
def test_any_words_survive_a_file(tmp_path_factory, words):
    words = [*words, "a\u2028b"]
    sentence = Sentence(words, words, range(len(words)), words, comments=["two\nlines"])
    path = tmp_path_factory.getbasetemp() / "words.conllu"
    write_conllu([sentence], path)
    assert read_conllu(path) == [sentence]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    sentences = read(tmp_path, TEXT)
    for bad in ("text", Sentence(["\ud800"], ["X"])):
        with pytest.raises((TypeError, UnicodeError)):
            write_conllu([*sentences, bad], tmp_path / "sample.conllu")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [TEXT.encode()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "at least one word"),
        (("ab", ["X", "X"]), "not the text"),
        ((["a", "b"], ["X"]), "as many tags"),
        ((["a\tb"], ["X"]), "no tab"),
        ((["a", "b"], ["X", "X"], [2, 1]), "cycle"),
        ((["a"], ["X"], None, ["root"]), "need heads"),
    ],
)
def test_a_bad_sentence_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sentence(*arguments)


@pytest.mark.parametrize("name", ["en_ewt", "en_atis", "la_circse"])
def test_a_real_file_reads_as_the_library_reads_it_and_is_written_back(name, tmp_path):
    path = Path(os.environ.get("LABKIT_DATA", ""), "ud", name, f"{name}-ud-dev.conllu")
    if not path.is_file():
        pytest.skip("needs the treebanks in LABKIT_DATA")
    sentences = read_conllu(path)
    assert [list(zip(s.words, s.heads, s.labels)) for s in sentences] == [
        [(t["form"], t["head"], t["deprel"]) for t in tokens if isinstance(t["id"], int)]
        for tokens in conllu.parse(path.read_text(encoding="utf-8"))
    ]
    write_conllu(sentences, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


ENHANCED = """\
# sent_id = 1
# text = Don't go, you stay
1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	_	_	3	aux	3:aux	_
2	n't	not	PART	_	_	3	advmod	3:advmod	_
3	go	go	VERB	_	_	0	root	0:root	Cxn=Command|SpaceAfter=No
4	,	,	PUNCT	_	_	6	punct	6:punct	_
5	you	you	PRON	_	_	6	nsubj	5.1:nsubj|6:nsubj	CxnElt=3:Command.Agent
5.1	go	go	VERB	_	_	_	_	3:conj	CopyOf=3
6	stay	stay	VERB	_	_	3	conj	3:conj	Gloss=remain

"""
NEW_TREE = [3, 3, 6, 3, 6, 0], ["aux", "advmod", "advcl", "punct", "nsubj", "root"]
PARSER = Path(__file__).parents[1] / "parsing" / "parser-v1.safetensors"


def written_and_valid(sentences, tmp_path):
    """The file's text, once it has passed levels 1 and 2 of the validator, which are the format."""
    write_conllu(sentences, tmp_path / "out.conllu")
    report = io.StringIO()
    state = Validator(lang="ud", level=2, output=report).validate_files([tmp_path / "out.conllu"])
    assert state.passed(), report.getvalue()
    return (tmp_path / "out.conllu").read_text(encoding="utf-8")


def test_a_new_tree_leaves_nothing_of_the_old_one(tmp_path):
    (sentence,) = read(tmp_path, ENHANCED)
    assert written_and_valid([sentence.with_tree(*NEW_TREE)], tmp_path).splitlines() == [
        "# sent_id = 1",
        "# text = Don't go, you stay",
        "1-2	Don't	_	_	_	_	_	_	_	_",
        "1	Do	do	AUX	_	_	3	aux	_	_",
        "2	n't	not	PART	_	_	3	advmod	_	_",
        "3	go	go	VERB	_	_	6	advcl	_	SpaceAfter=No",
        "4	,	,	PUNCT	_	_	3	punct	_	_",
        "5	you	you	PRON	_	_	6	nsubj	_	_",
        "6	stay	stay	VERB	_	_	0	root	_	Gloss=remain",
        "",
    ]
    assert written_and_valid([sentence], tmp_path) == ENHANCED


def test_beside_an_enhanced_graph_a_new_tree_is_its_own_graph(tmp_path):
    old, other = read(tmp_path, ENHANCED + ENHANCED.replace("id = 1", "id = 2"))
    made = Sentence(["Go"], ["VERB"], [0], ["root"])
    text = written_and_valid([old, other.with_tree(*NEW_TREE), made], tmp_path)
    assert text.startswith(ENHANCED)
    for token in itertools.chain(*conllu.parse(text)[1:]):
        assert token["head"] is None or token["deps"] == [(token["deprel"], token["head"])]


def test_no_half_of_a_mention_outlives_its_empty_node(tmp_path):
    text = ENHANCED.replace("CopyOf=3", "Entity=(e1").replace("Gloss=remain", "Entity=e1)")
    assert "Entity" not in written_and_valid(
        [read(tmp_path, text)[0].with_tree(*NEW_TREE)], tmp_path
    )


def test_sentences_from_no_file_get_the_comments_that_the_format_requires(tmp_path):
    made = [
        Sentence(["Go", "!"], ["VERB", "PUNCT"], [0, 1], ["root", "punct"], comments=comments)
        for comments in ([], ["sent_id = mine"], ["text = Go !"], ["a remark"])
    ]
    written_and_valid(made, tmp_path)
    again = read_conllu(tmp_path / "out.conllu")
    assert again == made
    written_and_valid([again[0].with_tree([0, 1], ["root", "dep"]), made[0], again[0]], tmp_path)


@pytest.mark.parametrize("name", [None, "en_ewt", "en_atis", "la_circse"])
@pytest.mark.filterwarnings("ignore:Most of these tags")
def test_parses_pass_the_official_validator(name, tmp_path):
    path = Path(os.environ.get("LABKIT_DATA", ""), "ud", str(name), f"{name}-ud-dev.conllu")
    if name and not path.is_file():
        pytest.skip("needs the treebanks in LABKIT_DATA")
    gold = read_conllu(path) if name else lk.datasets.treebank().dev
    parses = lk.parsing.Parser.load(PARSER).parse_all(gold, width=1)
    text = written_and_valid(parses, tmp_path)
    assert read_conllu(tmp_path / "out.conllu") == parses
    assert all(token["deps"] is None for token in itertools.chain(*conllu.parse(text)))
