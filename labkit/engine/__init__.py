"""The course material: the arithmetic that defines a training step. Start at `stages.py`.

In running order: `model`, `activations`, `losses`, `sequences`, `weighting`, `metrics`,
`gradients`, `clipping`, `regularizers`, `updater`, `updaters`, `averaging`. A rate or a
coefficient may follow `schedules`. `formula`, `patterns` and `values` are helpers.
"""
