"""The modules behind `labkit.probes`."""
