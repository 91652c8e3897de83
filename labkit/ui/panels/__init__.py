"""The modules behind `labkit.panels`."""
