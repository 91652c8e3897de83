"""What TensorBoard's own reader finds in the callback's files."""

import contextlib
import importlib.util
import subprocess
import time

import pytest
import torch
from torch import nn

import labkit as lk


def build():
    torch.manual_seed(0)
    data = lk.datasets.moons(rows=50, batch_size=10)  # 4 steps an epoch
    return lk.Lab(nn.Linear(2, 2), data, loss="crossentropy", metrics=["accuracy"])


def reading(module):
    return pytest.importorskip(f"tensorboard.backend.event_processing.{module}")


def accumulator(folder):
    reader = reading("event_accumulator").EventAccumulator(str(folder))
    return lambda: {
        tag: [(point.step, point.value) for point in reader.Scalars(tag)]
        for tag in reader.Reload().Tags()["scalars"]
    }


def plugin_accumulator(folder):
    """The reader of `tensorboard --load_fast=false`."""
    reader = reading("plugin_event_accumulator").EventAccumulator(str(folder), None, {"scalars": 0})
    return lambda: {
        tag: [(point.step, point.tensor_proto.float_val[0]) for point in reader.Tensors(tag)]
        for tag in reader.Reload().Tags()["tensors"]
    }


def every_event(folder):
    curves = {}
    for path in sorted(folder.glob("events.*")):
        for event in reading("event_file_loader").LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                curves.setdefault(value.tag, []).append((event.step, value.simple_value))
    return curves


@contextlib.contextmanager
def data_server(folder, port_file):
    """The reader that `tensorboard` starts by default. It listens on loopback."""
    binary = pytest.importorskip("tensorboard_data_server").server_binary()
    if binary is None:
        pytest.skip("TensorBoard has no data server for this platform.")
    import grpc
    from tensorboard.context import RequestContext
    from tensorboard.data import grpc_provider

    options = [f"--logdir={folder}", "--port=0", f"--port-file={port_file}", "--reload=1"]
    with subprocess.Popen([binary, *options, "--die-after-stdin"], stdin=subprocess.PIPE):
        eventually(lambda: port_file.exists() and port_file.read_text().endswith("\n"))
        address = f"localhost:{int(port_file.read_text())}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))

            def read():
                runs = provider.read_scalars(
                    RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000
                )
                curves = runs.get(".", {})
                return {tag: [(one.step, one.value) for one in curves[tag]] for tag in curves}

            yield read


def eventually(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("The data server never got there.")


def curves_of(lab):
    def points(steps, values):
        return list(zip(steps, values.astype("float32").tolist()))

    ends = range(4, lab.iteration + 1, 4)
    curves = {f"step/{n}": points(range(lab.iteration), v) for n, v in lab.history.steps.items()}
    return curves | {f"epoch/{n}": points(ends, v) for n, v in lab.history.epochs.items() if ends}


def assert_matches(folder, lab):
    assert {"step/loss", "step/accuracy", "step/lr"} <= curves_of(lab).keys()
    assert accumulator(folder)() == curves_of(lab)
    assert plugin_accumulator(folder)() == curves_of(lab)
    assert every_event(folder) == curves_of(lab)


@pytest.mark.parametrize("period", [{"steps": 1}, {"steps": 6}, {"epochs": 1}])
def test_every_value_is_written_once_however_often_it_is_called(tmp_path, period):
    lab = build()
    lab.fit(steps=2, progress=False)
    lab.every(lk.TensorBoard(tmp_path / "new" / "run"), **period)
    lab.fit(steps=10, progress=False)
    assert_matches(tmp_path / "new" / "run", lab)


@pytest.mark.parametrize("back_to, until", [(0, 4), (4, 8), (5, 16), (11, 12)])
def test_undone_steps_leave_the_curves(tmp_path, back_to, until):
    lab = build()
    lab.every(lk.TensorBoard(tmp_path), epochs=1)
    lab.fit(epochs=3, progress=False)
    lab.rewind(back_to)
    lab.set(lr=0.3)
    lab.fit(steps=until - back_to, progress=False)
    assert_matches(tmp_path, lab)


@pytest.mark.parametrize("back_to, steps", [(0, 2), (5, 1), (5, 9)])
def test_readers_that_are_open_follow_a_rewind(tmp_path, back_to, steps):
    lab, folder = build(), tmp_path / "run"
    lab.every(lk.TensorBoard(folder), steps=1)
    lab.fit(epochs=3, progress=False)
    (folder / "notes.txt").write_text("mine")
    readers = [accumulator(folder), plugin_accumulator(folder)]
    with data_server(folder, tmp_path / "port") as served:
        eventually(lambda: served() == curves_of(lab))
        assert all(read() == curves_of(lab) for read in readers)
        lab.rewind(back_to)
        lab.every(lk.TensorBoard(folder), steps=1)
        lab.set(lr=0.3)
        lab.fit(steps=steps, progress=False)
        # The data server keeps an old curve until a new one has a point.
        eventually(lambda: served().items() >= curves_of(lab).items())
    for read in readers:
        assert {tag: points for tag, points in read().items() if points} == curves_of(lab)
    with data_server(folder, tmp_path / "second port") as served:
        eventually(lambda: served() == curves_of(lab))
    assert_matches(folder, lab)
    assert (folder / "notes.txt").read_text() == "mine"


def test_running_the_cell_again_doubles_no_point(tmp_path):
    lab = build()
    for _ in range(2):
        lab.every(lk.TensorBoard(tmp_path), epochs=1)
        lab.fit(epochs=1, progress=False)
    assert_matches(tmp_path, lab)


def test_without_the_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorboard"):
        lk.TensorBoard("runs")
