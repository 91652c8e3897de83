"""Ways to scale a run or leave with it: sweeps, precision, workers and export."""
