"""The notebooks as they are stored. nbval shows that running them gives these same outputs."""

import re
from urllib.parse import unquote

import nbformat
import pytest

from tests.notebooks.lessons import check_errors, derive_lesson, tags
from tests.notebooks.refresh import METADATA, NOTEBOOKS, WIDGET_VIEW, find_notebooks, machine_traces

NAMES = [path.relative_to(NOTEBOOKS).as_posix() for path in find_notebooks()]
LESSONS = sorted(
    {name.split("/")[1] for name in NAMES if name.startswith(("lessons/", "solutions/"))}
)
STALE = "Run `make notebooks`."


def read(name):
    return nbformat.read(NOTEBOOKS / name, as_version=4)


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_clean(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert notebook.metadata == METADATA, STALE
    assert WIDGET_VIEW not in nbformat.writes(notebook), STALE
    assert machine_traces(notebook) == []
    assert (NOTEBOOKS / name).stat().st_size < 1_000_000


@pytest.mark.parametrize("name", NAMES)
def test_nbval_compares_every_cell(name):
    for cell in read(name).cells:
        excused = name.startswith("lessons/") and "uses-answer" in tags(cell)
        if cell.cell_type == "code" and not excused:
            assert cell.execution_count, STALE
            assert not re.search(r"nbval.(skip|ignore)", f"{cell.source} {tags(cell)}", re.I)


@pytest.mark.parametrize("name", NAMES)
def test_links_lead_somewhere(name):
    prose = "\n".join(cell.source for cell in read(name).cells if cell.cell_type == "markdown")
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", prose, flags=re.S)
    links = re.findall(r"\]\(([^):#]+)[#)]", prose)
    folder = (NOTEBOOKS / name).parent
    assert [link for link in links if not (folder / unquote(link)).exists()] == []


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_is_its_solution_without_the_answers(name):
    def written(notebook):
        return [(cell.cell_type, cell.source, tags(cell)) for cell in notebook.cells]

    derived = derive_lesson(read(f"solutions/{name}"))
    assert written(read(f"lessons/{name}")) == written(derived), STALE


@pytest.mark.parametrize("name", LESSONS)
def test_the_solution_passes_and_an_empty_answer_fails(name):
    assert set(check_errors(read(f"solutions/{name}"))) == {None}
    assert set(check_errors(read(f"lessons/{name}"))) == {"AssertionError"}
