"""The step benchmark on the accelerator, beside the same hand-written loops."""

from labkit.runtime.devices import choose_device
from tests.benchmarks import step

if __name__ == "__main__":
    device = choose_device("auto").type
    print("There is no accelerator here.") if device == "cpu" else step.main(device)
