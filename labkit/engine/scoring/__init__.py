"""The parts behind `loss`, `weight` and `metrics`. Start reading at `objective.py`."""
