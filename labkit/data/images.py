"""Small grey images with labels."""

from __future__ import annotations

import gzip
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from labkit.data.data import Data
from labkit.data.downloads import fetch
from labkit.data.naming import with_names

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
MNIST_FILES = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
FASHION_FILES = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def digits(*, batch_size: int = 32, validation: float | None = 0.2, split_seed: int = 0) -> Data:
    """1,797 handwritten digits as 1x8x8 images from 0 to 1. Needs no network.

    By Alpaydin and Kaynak (UCI Machine Learning Repository), as shipped with scikit-learn.

    >>> data = lk.datasets.digits()
    >>> data.x.shape[1:], len(data) + len(data.validation)
    (torch.Size([1, 8, 8]), 1797)
    """
    from sklearn.datasets import load_digits

    source = load_digits()
    data = Data(
        (source.images[:, None] / 16).astype(np.float32),
        source.target.astype(np.int64),
        batch_size=batch_size,
        validation=validation,
        split_seed=split_seed,
    )
    return with_names(data, classes="0123456789")


def mnist(
    *, batch_size: int = 32, validation: float | str | None = "test", split_seed: int = 0
) -> Data:
    """60,000 handwritten digits as 1x28x28 images from 0 to 1. Downloads 12 MB, once.

    It validates on the 10,000 test images, unless `validation` is a fraction or None. A folder
    `mnist` in `LABKIT_DATA`, with the four .gz files, is used before any download.

    By LeCun, Cortes and Burges, from data of the US National Institute of Standards and Technology.

    >>> lk.datasets.mnist().x.shape  # doctest: +SKIP
    torch.Size([60000, 1, 28, 28])
    """
    return _from_idx(
        "mnist", MNIST_URL, MNIST_FILES, "0123456789", batch_size, validation, split_seed
    )


def fashion_mnist(
    *, batch_size: int = 32, validation: float | str | None = "test", split_seed: int = 0
) -> Data:
    """60,000 pieces of clothing in 10 classes, shaped like `mnist`. Downloads 31 MB, once.

    Its folder in `LABKIT_DATA` is `fashion_mnist`. By Xiao, Rasul and Vollgraf (Zalando Research).

    >>> lk.datasets.fashion_mnist().classes[:2]  # doctest: +SKIP
    ['T-shirt/top', 'Trouser']
    """
    return _from_idx(
        "fashion_mnist",
        FASHION_URL,
        FASHION_FILES,
        FASHION_CLASSES,
        batch_size,
        validation,
        split_seed,
    )


def _from_idx(
    folder: str,
    url: str,
    files: Mapping[str, str],
    classes: Sequence[str],
    batch_size: int,
    validation: float | str | None,
    split_seed: int,
) -> Data:
    if isinstance(validation, str) and validation != "test":
        raise ValueError(f"validation must be 'test', a fraction or None, not {validation!r}.")
    paths = fetch(folder, url, files)

    def part(images: Path, labels: Path, validation: float | Data | None) -> Data:
        return Data(
            np.divide(_read_idx(images)[:, None], 255, dtype=np.float32),
            _read_idx(labels).astype(np.int64),
            batch_size=batch_size,
            validation=validation,
            split_seed=split_seed,
        )

    held_out = part(paths[2], paths[3], None) if isinstance(validation, str) else validation
    return with_names(part(paths[0], paths[1], held_out), classes=classes)


def _read_idx(path: Path) -> np.ndarray:
    """The fourth byte counts the axes; their lengths follow, and then one byte a value."""
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
