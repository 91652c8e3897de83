"""labkit beside Keras 3, Lightning and skorch, where installed: `pip install ".[rivals]"`.

All train the same network from the same weights, on shuffled batches, with Adam, cross-entropy and
a running accuracy, and with no progress bar, log file or checkpoint. Keras takes one backend to a
process, so each trainer lives in its own. They share one core, and take turns at an epoch each.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn

from tests.benchmarks.workloads import LR, WORKLOADS

# Each trainer returns a function that trains for an epoch, and gives (steps so far, epoch's loss).


def labkit_trainer(model, x, y, batch_size):
    import labkit as lk

    data = lk.Data(x, y, batch_size=batch_size)
    lab = lk.Lab(model, data, loss="crossentropy", metrics=["accuracy"], updater=lk.Adam(LR))

    def epoch():
        lab.fit(epochs=1, progress=False)
        return lab.iteration, lab.history.epoch_values("loss")[-1]

    return epoch


def keras_trainer(model, x, y, batch_size, *, backend, steps_per_execution=1):
    os.environ["KERAS_BACKEND"] = backend
    import keras

    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    layers = [
        keras.layers.Dense(linear.out_features, None if linear is linears[-1] else "relu")
        for linear in linears
    ]
    network = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    for layer, linear in zip(layers, linears):
        layer.set_weights([linear.weight.detach().numpy().T, linear.bias.detach().numpy()])
    # jit_compile stays "auto": XLA on JAX, and eager on torch.
    network.compile(
        optimizer=keras.optimizers.Adam(LR, epsilon=1e-8),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=steps_per_execution,
    )

    def epoch():
        history = network.fit(x, y, batch_size=batch_size, verbose=0).history
        return int(network.optimizer.iterations.numpy()), history["loss"][-1]

    return epoch


def lightning_trainer(model, x, y, batch_size):
    import lightning
    import torchmetrics

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    classes = model(torch.as_tensor(x[:1])).shape[-1]

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
            # Turning off the checks of every batch is torchmetrics' advice for speed.
            self.accuracy = torchmetrics.Accuracy(
                "multiclass", num_classes=classes, validate_args=False
            )
            self.optimizer = torch.optim.Adam(model.parameters(), LR)

        def training_step(self, batch, index):
            logits = self.model(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.accuracy.update(logits, batch[1])
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(logits))
            self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return self.optimizer

    rows = torch.utils.data.TensorDataset(torch.as_tensor(x), torch.as_tensor(y))
    loader = torch.utils.data.DataLoader(rows, batch_size=batch_size, shuffle=True)
    classifier = Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )

    def epoch():
        trainer.fit_loop.max_epochs += 1
        trainer.fit(classifier, loader)
        return trainer.global_step, trainer.callback_metrics["loss"]

    return epoch


def skorch_trainer(model, x, y, batch_size):
    import skorch

    network = skorch.NeuralNetClassifier(
        model,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=LR,
        max_epochs=1,
        batch_size=batch_size,
        iterator_train__shuffle=True,
        train_split=None,
        callbacks=[skorch.callbacks.EpochScoring("accuracy", on_train=True, lower_is_better=False)],
        verbose=0,
    )

    def epoch():
        history = network.partial_fit(x, y).history
        return sum(history[:, "train_batch_count"]), history[-1, "train_loss"]

    return epoch


# name: (the packages it needs, its trainer)
TRAINERS = {
    "labkit": ([], labkit_trainer),
    "Keras on torch": (["keras"], partial(keras_trainer, backend="torch")),
    "Keras on JAX": (["keras", "jax"], partial(keras_trainer, backend="jax")),
    # Keras advises this for small models. Callbacks then see only every 32nd step.
    "Keras on JAX, 32 steps a call": (
        ["keras", "jax"],
        partial(keras_trainer, backend="jax", steps_per_execution=32),
    ),
    "Lightning": (["lightning"], lightning_trainer),
    "skorch": (["skorch"], skorch_trainer),
}

_this_process = {}


def prepare(name, workload_name, steps):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    workload = WORKLOADS[workload_name]
    x, y = map(np.asarray, workload.arrays(steps))
    _this_process["epoch"] = TRAINERS[name][1](workload.model(), x, y, workload.batch_size)


def timed_epoch():
    start = time.perf_counter()
    steps_done, loss = _this_process["epoch"]()
    loss = float(loss)
    return time.perf_counter() - start, steps_done, loss


def measure(processes, workload_name, steps, rounds):
    """By trainer: seconds for the first epoch, the median of the others, and the first loss."""
    epochs = {name: [] for name in processes}
    for name, process in processes.items():
        process.submit(prepare, name, workload_name, steps).result()
    for done in range(1, rounds + 2):
        for name, process in processes.items():
            seconds, steps_done, loss = process.submit(timed_epoch).result()
            assert steps_done == done * steps, f"{name} took {steps_done} steps, not {done * steps}"
            epochs[name].append((seconds, loss))
    return {
        name: (first[0], statistics.median(seconds for seconds, _ in later), first[1])
        for name, (first, *later) in epochs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=256, help="steps in an epoch")
    parser.add_argument("--rounds", type=int, default=5, help="epochs timed after the first")
    options = parser.parse_args()

    names = [name for name, (needs, _) in TRAINERS.items() if all(map(find_spec, needs))]
    if missing := [name for name in TRAINERS if name not in names]:
        print(f'Not installed: {"; ".join(missing)}. To add them: pip install ".[rivals]"')
    if names == ["labkit"]:
        return
    packages = sorted({"torch", *(package for name in names for package in TRAINERS[name][0])})
    print(", ".join(f"{package} {version(package)}" for package in packages))
    # XLA ignores OMP_NUM_THREADS, so the core itself is the limit. Processes inherit it.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    else:
        print("This system cannot hold JAX to one core.")

    print("\n| workload | trainer | µs a step | times labkit's | first epoch, s | its loss |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    faster = []
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for workload_name in WORKLOADS:
            results = measure(processes, workload_name, options.steps, options.rounds)
            for name, (first, later, loss) in results.items():
                ratio = later / results["labkit"][1]
                print(
                    f"| {workload_name} | {name} | {later / options.steps * 1e6:,.0f} "
                    f"| {ratio:.2f} | {first:.2f} | {loss:.3f} |",
                    flush=True,
                )
                if ratio < 1:
                    faster.append(f"{name} ({workload_name})")
    print(f"\nFaster than labkit: {'; '.join(faster) or 'none'}.")


if __name__ == "__main__":
    main()
