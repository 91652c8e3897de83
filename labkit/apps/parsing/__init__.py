"""The modules behind `labkit.parsing`."""
