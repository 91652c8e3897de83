"""What is learned from runs: probes, diagnosis, sweeps, export and checks."""
