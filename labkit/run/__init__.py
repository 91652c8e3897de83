"""The runner that walks the stages; history, snapshots, checkpoints and callbacks."""
