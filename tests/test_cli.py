"""The `labkit` command."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from jupyterlab.labapp import LabApp

from labkit.apps import cli
from tests.browser.jupyter import is_listening, wait_for


@pytest.fixture
def launches(tmp_path, monkeypatch):
    """Two shipped notebooks, and a record of what JupyterLab is started with."""
    shipped = tmp_path / "shipped"
    for name in ("tour.ipynb", "lessons/01.ipynb", "lessons/.ipynb_checkpoints/01.ipynb"):
        (shipped / name).parent.mkdir(parents=True, exist_ok=True)
        (shipped / name).write_text(name)
    monkeypatch.setattr(cli, "_shipped_notebooks", lambda: shipped)
    monkeypatch.setattr(os, "geteuid", lambda: 1000, raising=False)
    monkeypatch.chdir(tmp_path)
    started = []
    monkeypatch.setattr(LabApp, "launch_instance", started.append)
    return started


def contents(folder):
    files = Path(folder).rglob("*.ipynb")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_it_copies_the_notebooks_and_opens_the_tour(launches):
    cli.main([])
    folder = Path("labkit-notebooks").absolute()
    assert contents(folder) == {name: name for name in ("tour.ipynb", "lessons/01.ipynb")}
    assert launches == [
        [f"--ServerApp.root_dir={folder}", "--LabApp.default_url=/lab/tree/tour.ipynb"]
    ]


def test_edits_are_kept_and_what_was_deleted_comes_back(launches, capsys):
    cli.main(["my course", "--copy-only"])
    Path("my course/tour.ipynb").write_text("mine")
    Path("my course/lessons/01.ipynb").unlink()
    cli.main(["my course", "--copy-only"])
    assert contents("my course") == {"tour.ipynb": "mine", "lessons/01.ipynb": "lessons/01.ipynb"}
    assert "Kept your tour.ipynb" in capsys.readouterr().out
    assert launches == []


def test_a_copy_that_dies_leaves_no_half_file(launches, monkeypatch):
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: "text, which cannot be written")
    with pytest.raises(TypeError):
        cli.main(["course"])
    assert contents("course") == {}
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    cli.main(["course"])
    assert len(contents("course")) == 2


@pytest.mark.parametrize(
    ("words", "folder", "passed"),
    [
        ("course --port 8890 --no-browser", "course", "--port 8890 --no-browser"),
        ("--port 8890 --no-browser course", "course", "--port 8890 --no-browser"),
        ("--port=8890 course -y", "course", "--port=8890 -y"),
        ("--port 8890", "labkit-notebooks", "--port 8890"),
        ("--IdentityProvider.token abc", "labkit-notebooks", "--IdentityProvider.token abc"),
        ("--co x", "labkit-notebooks", "--co x"),
    ],
)
def test_other_options_go_to_jupyter(launches, words, folder, passed):
    cli.main(words.split())
    assert launches[0][0] == f"--ServerApp.root_dir={Path(folder).absolute()}"
    assert launches[0][2:] == passed.split()


def test_no_option_is_given_twice(launches, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    cli.main([])
    cli.main(["--allow-root", "--notebook-dir=."])
    assert launches[0][2:] == ["--allow-root"]
    assert launches[1] == ["--allow-root", "--notebook-dir=."]


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ("--version", 0, "labkit 0."),
        ("--help", 0, "never overwritten"),
        ("one two", 2, "give one folder"),
        ("shipped/tour.ipynb", 1, "cannot copy the notebooks to"),
    ],
)
def test_it_answers_without_starting_jupyter(launches, capsys, words, code, text):
    with pytest.raises(SystemExit) as stop:
        cli.main(words.split())
    assert stop.value.code == code
    assert text in " ".join("".join(capsys.readouterr()).split())
    assert launches == [] and not Path("labkit-notebooks").exists()


def test_the_real_server_is_on_loopback_behind_its_token(tmp_path):
    runtime, log = tmp_path / "runtime", tmp_path / "log"
    folders = {"JUPYTER_RUNTIME_DIR": str(runtime), "JUPYTER_CONFIG_DIR": str(tmp_path / "config")}
    command = [
        sys.executable,
        "-m",
        "labkit.apps.cli",
        tmp_path / "course",
        "--no-browser",
        "--port=0",
    ]
    with log.open("w") as output:
        server = subprocess.Popen(command, env=os.environ | folders, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while "Use Control-C" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        about = json.loads(next(runtime.glob("jpserver-*.json")).read_text())
        assert about["hostname"] in ("localhost", "127.0.0.1")
        wait_for(lambda: is_listening(about["port"]), "the server to answer")
        get, token = build_opener(ProxyHandler({})).open, f"?token={about['token']}"
        with pytest.raises(HTTPError, match="403") as refusal:
            get(f"{about['url']}api/contents/tour.ipynb")
        refusal.value.close()
        with get(f"{about['url']}api/contents/tour.ipynb{token}") as response:
            assert json.load(response)["content"]["cells"]
        with get(about["url"] + token) as response:
            assert "/lab/tree/tour.ipynb" in response.url
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(60)
