"""The entry point of the `labkit` command."""

from labkit.apps.cli import main

__all__ = ["main"]
