"""The parts behind the stages from `clip` to `average`. Start reading at `updaters.py`."""
