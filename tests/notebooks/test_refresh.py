"""The tool that refreshes notebooks and derives lessons."""

import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from tests.notebooks import refresh
from tests.notebooks.lessons import check_errors, derive_lesson

ANSWER = "def double(x):\n    # BEGIN SOLUTION\n    return 2 * x\n    # END SOLUTION"

DISPLAYS = """
import base64, io, warnings
from IPython.display import display
from PIL import Image

view = {"application/vnd.jupyter.widget-view+json": {"model_id": "1"}, "text/plain": "live"}
handle = display(view, raw=True, display_id=True)
buffer = io.BytesIO()
Image.new("RGB", (4, 4), "red").save(buffer, "PNG")
picture = base64.b64encode(buffer.getvalue()).decode()
handle.update({"image/png": picture, "text/plain": "picture"}, raw=True)
warnings.warn("careful")
"""


def tagged(source, tag):
    return new_code_cell(source, metadata={"tags": [tag]})


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (
            new_code_cell(f"{ANSWER}\n{ANSWER}"),
            "\n".join(["def double(x):\n    ...  # your answer"] * 2),
        ),
        (new_code_cell("a = 1\nb = 2  # SOLUTION\nc = 3"), "a = 1\nb = ...  # your answer\nc = 3"),
        (new_code_cell("a, b = f(\n    x=1,\n)  # SOLUTION"), "a, b = ...  # your answer"),
        (
            new_markdown_cell("Why? <!-- BEGIN SOLUTION -->\nSo.\n<!-- END SOLUTION -->"),
            "Why? *Your answer.*",
        ),
    ],
)
def test_answers_are_taken_out(cell, expected):
    assert derive_lesson(new_notebook(cells=[cell])).cells[0].source == expected


@pytest.mark.parametrize(
    "source", ["# BEGIN SOLUTION\nx = 1", "f(1)  # SOLUTION", f"# BEGIN SOLUTION\nx = 1\n{ANSWER}"]
)
def test_a_stray_marker_is_an_error(source):
    with pytest.raises(ValueError, match="SOLUTION marker"):
        derive_lesson(new_notebook(cells=[new_code_cell(source)]))


@pytest.mark.parametrize(
    ("text", "found"),
    [(f"saved to {sys.prefix}/run", 1), ("<Lab at 0x7f00aa112233>", 1), ("loss 0.25, a/tmp/b", 0)],
)
def test_traces_of_the_machine_are_found(text, found):
    cell = new_code_cell(outputs=[new_output("stream", text=text)])
    assert len(refresh.machine_traces(new_notebook(cells=[cell]))) == found


def write_solution(folder, *cells):
    path = folder / "solutions" / "01-doubling.ipynb"
    path.parent.mkdir()
    nbformat.write(new_notebook(cells=list(cells)), path)
    return path


def test_refresh_writes_a_solution_and_its_lesson(tmp_path):
    path = write_solution(
        tmp_path,
        new_code_cell(DISPLAYS),
        new_code_cell(ANSWER),
        tagged("assert double(2) == 4, 'not yet'", "check"),
        tagged("double(3) + 1", "uses-answer"),
    )
    refresh.refresh(path)
    solution = nbformat.read(path, as_version=4)
    lesson = nbformat.read(tmp_path / "lessons" / path.name, as_version=4)

    shown, warning = solution.cells[0].outputs
    assert set(shown.data) == {"image/png", "text/plain"} and shown.data["text/plain"] == "live"
    assert warning.text.startswith("UserWarning: careful")
    assert lesson.cells[0] == solution.cells[0]
    assert solution.cells[3].outputs[0].data["text/plain"] == "7"
    assert lesson.cells[3].outputs == []
    assert lesson.cells[2].outputs[0].traceback == ["AssertionError: not yet"]
    assert (check_errors(solution), check_errors(lesson)) == ([None], ["AssertionError"])


def test_a_check_that_an_empty_answer_passes_is_refused(tmp_path):
    path = write_solution(tmp_path, new_code_cell(ANSWER), tagged("assert double", "check"))
    with pytest.raises(ValueError, match="Check 1 in lessons/ raised nothing"):
        refresh.refresh(path)
    assert not list((tmp_path / "lessons").iterdir())
