"""The modules behind `labkit.checks`."""
