"""Downloads, from a server on loopback, and the data sets that need them."""

import functools
import gzip
import hashlib
import http.server
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import labkit as lk
from labkit.data import downloads, images, sequences

NAMES = Path(os.environ.get("LABKIT_DATA", ""), "names", "names.txt")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves `folder`, and lists what was asked for in `requests`."""
    folder, requests = tmp_path / "site", []
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    def publish(name, content):
        (folder / name).write_bytes(content)
        return {name: hashlib.sha256(content).hexdigest()}

    monkeypatch.setattr(downloads, "_cache", lambda: tmp_path / "cache")
    monkeypatch.delenv("LABKIT_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(url=url, publish=publish, requests=requests)
        server.shutdown()
        thread.join()


def test_a_file_is_downloaded_once_and_again_if_the_copy_is_damaged(site):
    files = site.publish("a.txt", b"content")
    [path] = downloads.fetch("set", site.url, files)
    assert downloads.fetch("set", site.url, files) == [path]
    assert site.requests == ["/a.txt"]
    path.write_bytes(b"cont")
    assert downloads.fetch("set", site.url, files)[0].read_bytes() == b"content"


def test_a_wrong_download_is_thrown_away(site, tmp_path):
    files = site.publish("a.txt", b"content")
    site.publish("a.txt", b"<html>Please log in</html>")
    with pytest.raises(ValueError, match="does not have the checksum"):
        downloads.fetch("set", site.url, files)
    assert not list((tmp_path / "cache" / "set").iterdir())


def test_a_failed_download_says_where_to_put_the_files(site):
    with pytest.raises(OSError, match="get absent.txt from .* LABKIT_DATA"):
        downloads.fetch("set", site.url, {"absent.txt": "0" * 64})


def test_the_data_folder_comes_first_and_is_checked_too(site, tmp_path, monkeypatch):
    files = site.publish("a.txt", b"content")
    monkeypatch.setenv("LABKIT_DATA", str(tmp_path))
    assert downloads.fetch("site", site.url, files) == [tmp_path / "site" / "a.txt"]
    site.publish("a.txt", b"edited")
    with pytest.raises(ValueError, match="not the published file"):
        downloads.fetch("site", site.url, files)
    assert site.requests == []


@pytest.mark.parametrize(
    "load, prefix, last",
    [(lk.datasets.mnist, "MNIST", "9"), (lk.datasets.fashion_mnist, "FASHION", "Ankle boot")],
)
def test_images_in_the_idx_format(site, monkeypatch, load, prefix, last):
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 256, (10, 28, 28)), np.arange(10)]
    arrays += [random.integers(0, 256, (4, 28, 28)), np.arange(4)]
    files = {}
    for name, array in zip(getattr(images, f"{prefix}_FILES"), arrays):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        content = gzip.compress(header + array.astype(np.uint8).tobytes())
        site.publish(name, content)
        files[name] = "md5:" + hashlib.md5(content).hexdigest()
    monkeypatch.setattr(images, f"{prefix}_URL", site.url)
    monkeypatch.setattr(images, f"{prefix}_FILES", files)

    data = load()
    assert torch.allclose(data.x, torch.tensor(arrays[0])[:, None] / 255)
    assert torch.allclose(data.validation.x, torch.tensor(arrays[2])[:, None] / 255)
    assert data.y.tolist() == list(range(10)) and data.classes[-1] == last
    assert len(load(validation=0.2)) == 8 and load(validation=None).validation is None


def test_names_are_padded_and_counted_once(site, monkeypatch):
    monkeypatch.setattr(sequences, "NAMES_URL", site.url)
    monkeypatch.setattr(sequences, "NAMES_FILES", site.publish("names.txt", b"ab\nz\nab"))
    data = lk.datasets.names(validation=None)
    assert data.x.tolist() == [[0, 1, 2], [0, 26, 0]]
    assert data.y.tolist() == [[1, 2, 0], [26, 0, 0]]
    assert data.mask.tolist() == [[True, True, True], [True, True, False]]


@pytest.mark.skipif(not NAMES.is_file(), reason="needs the names in LABKIT_DATA")
def test_the_published_names():
    data = lk.datasets.names(validation=None)
    assert data.x.shape == (29_494, 16)
    assert "".join(data.classes[letter] for letter in data.y[0][data.mask[0]]) == "emma."
