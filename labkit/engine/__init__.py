"""The step record, the stages and their parts. Start reading at `stages.py`."""
