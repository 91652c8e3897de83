"""The record of a run: events, history, snapshots, replay and files."""
