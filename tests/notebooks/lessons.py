"""Derive a lesson from its solution, by taking the answers out.

An answer is marked in one of three ways:

    # BEGIN SOLUTION            lines of code, which become `...`
    # END SOLUTION

    rate = 0.1  # SOLUTION      an assignment, which becomes `rate = ...`

    <!-- BEGIN SOLUTION -->     prose
    <!-- END SOLUTION -->

A cell tagged `check` passes in the solution, and raises AssertionError in the lesson. A cell tagged
`uses-answer` means nothing without the answer, so the lesson stores it unrun.
"""

import ast
import copy
import re

CHECK = "check"
USES_ANSWER = "uses-answer"

CODE_BLOCK = re.compile(
    r"^( *)#+ BEGIN SOLUTION\n(?:(?!SOLUTION).)*^ *#+ END SOLUTION$", re.M | re.S
)
PROSE_BLOCK = re.compile(r"<!-- BEGIN SOLUTION -->.*?<!-- END SOLUTION -->", re.S)
BLANK = "...  # your answer"


def tags(cell):
    return cell.metadata.get("tags", [])


def derive_lesson(solution):
    """A copy of the solution with no answers and no outputs."""
    lesson = copy.deepcopy(solution)
    for cell in lesson.cells:
        if cell.cell_type == "code":
            cell.source = _blank_assignments(CODE_BLOCK.sub(rf"\1{BLANK}", cell.source))
            cell.outputs, cell.execution_count = [], None
        else:
            cell.source = PROSE_BLOCK.sub("*Your answer.*", cell.source)
        if "SOLUTION" in cell.source:
            raise ValueError(f"A SOLUTION marker is misspelt or has no partner:\n{cell.source}")
        # With `raises-exception`, "Run All Cells" goes on past an exercise that is not done yet.
        if CHECK in tags(cell):
            cell.metadata.tags = sorted({*tags(cell), "raises-exception"})
        elif USES_ANSWER in tags(cell):
            cell.metadata.tags = sorted({*tags(cell), "raises-exception", "nbval-skip"})
    return lesson


def _blank_assignments(source):
    lines = source.split("\n")
    marked = {number for number, line in enumerate(lines, 1) if line.endswith("# SOLUTION")}
    if not marked:
        return source
    assignments = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda node: -node.lineno):
        if marked & set(range(node.lineno, node.end_lineno + 1)):
            target = ast.get_source_segment(source, node.targets[0])
            lines[node.lineno - 1 : node.end_lineno] = [
                f"{' ' * node.col_offset}{target} = {BLANK}"
            ]
    return "\n".join(lines)


def check_errors(notebook):
    """For each check cell, the name of the exception stored under it, or None if it passed."""
    return [
        next((output.ename for output in cell.outputs if output.output_type == "error"), None)
        for cell in notebook.cells
        if CHECK in tags(cell)
    ]
