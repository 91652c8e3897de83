"""Batches, tables, treebanks and ready-made data sets."""
