"""Public files, from the folder in LABKIT_DATA or by a checksummed download."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path

TIMEOUT_SECONDS = 30


def fetch(folder: str, url: str, checksums: Mapping[str, str]) -> list[Path]:
    """Return the paths of one data set's files, in the order of `checksums`.

    `checksums` maps each file's name to its SHA-256, or to `"md5:..."`. A file is looked for in
    `$LABKIT_DATA/<folder>`, then in the user's cache; failing both, `<url>/<name>` is downloaded
    into the cache. The folder in LABKIT_DATA is never written to, so a class can share one.
    """
    return [
        _find(folder, name, checksums) or _download(folder, url, name, checksums)
        for name in checksums
    ]


def _cache() -> Path:
    import pooch

    return Path(pooch.os_cache("labkit"))


def _find(folder: str, name: str, checksums: Mapping[str, str]) -> Path | None:
    root = os.environ.get("LABKIT_DATA")
    if root and (path := Path(root).expanduser() / folder / name).is_file():
        if not _matches(path, checksums[name]):
            raise ValueError(
                f"{path} is not the published file: its checksum is not {checksums[name]}. "
                "It is damaged, edited or of another release. Replace it, or remove it to have "
                "it downloaded."
            )
        return path
    path = _cache() / folder / name
    return path if path.is_file() and _matches(path, checksums[name]) else None


def _matches(path: Path, checksum: str) -> bool:
    import pooch

    algorithm, _, digest = checksum.rpartition(":")
    return bool(pooch.file_hash(str(path), alg=algorithm or "sha256") == digest)


def _download(folder: str, url: str, name: str, checksums: Mapping[str, str]) -> Path:
    import pooch

    address = f"{url.rstrip('/')}/{name}"
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel(logging.WARNING)  # the bar says enough, and holds no path of this machine
    try:
        return Path(
            pooch.retrieve(address, checksums[name], name, _cache() / folder, downloader=downloader)
        )
    except OSError as error:  # the errors of `requests` are OSErrors too
        raise OSError(
            f"Could not download {address} ({type(error).__name__}). "
            + _by_hand(folder, url, checksums)
        ) from error
    except ValueError as error:
        raise ValueError(
            f"What came from {address} does not have the checksum {checksums[name]}, and was "
            "thrown away: the download broke off, or a proxy answered in its place. "
            + _by_hand(folder, url, checksums)
        ) from error
    finally:
        logger.setLevel(level)


def _by_hand(folder: str, url: str, checksums: Mapping[str, str]) -> str:
    root = os.environ.get("LABKIT_DATA")
    place = (
        f"{Path(root).expanduser() / folder}"
        if root
        else f"{_cache() / folder}, or in <folder>/{folder} with LABKIT_DATA=<folder> set"
    )
    return f"To work offline, get {', '.join(checksums)} from {url} and put them in {place}."
