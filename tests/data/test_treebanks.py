import functools
import hashlib
import http.server
import os
import threading
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from labkit.data import downloads, treebanks
from labkit.data.conllu import write_conllu
from labkit.data.treebanks import treebank
from labkit.parsing import is_projective

PARTS = ("train", "dev", "test")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server that holds the treebank "mini", and an empty cache."""
    folder, requests, checksums = tmp_path / "served" / "ud" / "mini", [], []
    folder.mkdir(parents=True)
    for part in PARTS:
        path = folder / f"mini-ud-{part}.conllu"
        write_conllu(getattr(treebank(), part)[:3], path)
        checksums.append(hashlib.sha256(path.read_bytes()).hexdigest())

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        source = treebanks._Source(f"http://127.0.0.1:{running.server_port}", *checksums)
        monkeypatch.setattr(treebanks, "_SOURCES", {"mini": source})
        monkeypatch.setattr(downloads, "_cache", lambda: tmp_path / "cache")
        monkeypatch.delenv("LABKIT_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        running.folder, running.requests = folder, requests
        yield running
        running.shutdown()


def test_a_treebank_is_downloaded_once_with_a_progress_bar(server, capsys):
    for _ in range(2):
        mini = treebank("mini")
        assert all(getattr(mini, part) == getattr(treebank(), part)[:3] for part in PARTS)
    assert server.requests == [f"/mini-ud-{part}.conllu" for part in PARTS]
    assert "100%" in capsys.readouterr().err


def test_the_folder_in_labkit_data_needs_no_request(server, monkeypatch):
    monkeypatch.setenv("LABKIT_DATA", str(server.folder.parents[1]))
    assert treebank("mini").dev == treebank().dev[:3]
    assert server.requests == []


def test_a_changed_file_is_refused(server):
    write_conllu(treebank().dev[:2], server.folder / "mini-ud-dev.conllu")
    with pytest.raises(ValueError, match="checksum"):
        treebank("mini")


def test_a_failed_download_says_where_to_put_the_files(server):
    (server.folder / "mini-ud-train.conllu").unlink()
    with pytest.raises(OSError, match=r"mini-ud-train\.conllu.*put them in .*ud/mini.*LABKIT_DATA"):
        treebank("mini")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="en_ewt, en_atis, la_circse"):
        treebank("english")


@pytest.mark.parametrize("name", ["en_ewt", "en_atis", "la_circse"])
def test_the_checksums_are_those_of_the_published_files(name):
    folder = Path(os.environ.get("LABKIT_DATA", ""), "ud", name)
    if not folder.is_dir():
        pytest.skip("needs the treebanks in LABKIT_DATA")
    for part in PARTS:
        digest = hashlib.sha256((folder / f"{name}-ud-{part}.conllu").read_bytes()).hexdigest()
        assert digest == getattr(treebanks._SOURCES[name], part)


def test_the_generated_treebank_is_fixed_projective_and_without_repeats():
    generated = treebank()
    sentences = generated.train + generated.dev + generated.test
    assert generated == treebank()
    assert len({sentence.words for sentence in sentences}) == 900
    assert all(is_projective(sentence.heads) for sentence in sentences)


def test_tags_do_not_settle_the_generated_trees():
    sentences, trees = treebank().train, defaultdict(Counter)
    for sentence in sentences:
        trees[sentence.tags][sentence.heads] += 1
    best_by_tags = sum(max(counts.values()) for counts in trees.values())
    assert best_by_tags < 0.85 * len(sentences)
