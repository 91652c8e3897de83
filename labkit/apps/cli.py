"""The `labkit` command: copy the notebooks to a folder, and open JupyterLab on the tour."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from labkit import __version__

__all__ = ["main"]

DEFAULT_FOLDER = "labkit-notebooks"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, with the command line's arguments unless others are given.

    >>> from labkit.apps.cli import main
    >>> main(["course", "--copy-only"])
    Copied ... to ...course.
    """
    parser = argparse.ArgumentParser(
        prog="labkit",
        usage="labkit [FOLDER] [--copy-only] [JupyterLab's options]",
        description=f"Copy labkit's notebooks to FOLDER (default: {DEFAULT_FOLDER}), and open "
        "JupyterLab there on the tour. A file that is there already is never overwritten.",
        epilog="Any other option goes to JupyterLab, as in: labkit course --no-browser --port 8890",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"labkit {__version__}")
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    options, others = parser.parse_known_args(arguments)
    folders, jupyter_options = _separate(others)
    if len(folders) > 1:
        parser.error(f"give one folder, not {len(folders)}: {', '.join(folders)}")
    folder = Path(folders[0] if folders else DEFAULT_FOLDER).expanduser().absolute()

    try:
        copied, edited = _copy_notebooks(_shipped_notebooks(), folder)
    except OSError as error:
        parser.exit(1, f"labkit: cannot copy the notebooks to {folder}: {error}\n")
    print(f"Copied {len(copied)} notebook{'' if len(copied) == 1 else 's'} to {folder}.")
    for name in edited:
        print(f"Kept your {name}. Rename or delete it to get the one that labkit ships.")
    if not options.copy_only:
        from jupyterlab.labapp import LabApp

        print(flush=True)
        LabApp.launch_instance(_with_defaults(jupyter_options, folder))


def _separate(words: list[str]) -> tuple[list[str], list[str]]:
    """Folders, and Jupyter's options. In `--port 8890` the second word belongs to the first."""
    from jupyterlab.labapp import LabApp

    folders: list[str] = []
    options: list[str] = []
    takes_value = False
    for word in words:
        is_option = word.startswith("-")
        (options if is_option or takes_value else folders).append(word)
        takes_value = is_option and "=" not in word and word.lstrip("-") not in LabApp.flags
    return folders, options


def _shipped_notebooks() -> Path:
    """The folder of notebooks: inside the package when installed, and beside it in a clone."""
    package = Path(__file__).resolve().parents[1]
    inside = package / "notebooks"
    return inside if inside.is_dir() else package.with_name("notebooks")


def _copy_notebooks(source: Path, folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy what is missing. Return the names that were copied, and those that the user edited."""
    names = [path.relative_to(source) for path in sorted(source.rglob("*.ipynb"))]
    copied, edited = [], []
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if ".ipynb_checkpoints" in name.parts:
            continue
        target, content = folder / name, (source / name).read_bytes()
        if os.path.lexists(target):
            if not target.is_file() or target.read_bytes() != content:
                edited.append(name)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        file = target.open("xb")
        try:
            with file:
                file.write(content)
        except BaseException:
            # Half a file would pass for an edited one, and never be replaced.
            target.unlink()
            raise
        copied.append(name)
    return copied, edited


def _with_defaults(options: list[str], folder: Path) -> list[str]:
    """The options with labkit's defaults. Jupyter's own stay: loopback only, and a token."""
    given = {option.partition("=")[0] for option in options}
    defaults = []
    if not given & {"--notebook-dir", "--ServerApp.root_dir"}:
        defaults.append(f"--ServerApp.root_dir={folder}")
        if "--LabApp.default_url" not in given:
            defaults.append("--LabApp.default_url=/lab/tree/tour.ipynb")
    # In a container everyone is root, and Jupyter would refuse to start.
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    if is_root and not given & {"--allow-root", "--ServerApp.allow_root"}:
        defaults.append("--allow-root")
    return defaults + options


if __name__ == "__main__":
    main()
