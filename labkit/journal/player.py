"""Play: training in short slices on the kernel's own loop, so that other cells run in between."""

from __future__ import annotations

import asyncio
import logging
import weakref
from typing import Any

from torch import nn

SLICE_SECONDS = 0.03
BREATH_SECONDS = 0.001  # one message takes the loop several turns, so a bare yield is too short

_playing: weakref.WeakSet[Any] = weakref.WeakSet()


def start(lab: Any) -> asyncio.Task[None]:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "play() trains in the background of a notebook's kernel, and no event loop is running "
            "here. In a script use lab.fit()."
        ) from None
    _playing.add(lab)
    return loop.create_task(_play(weakref.ref(lab)))


def pause_others(model: nn.Module, but: Any) -> None:
    """Two labs must not train the same parameters in turn."""
    if others := [lab for lab in _playing if lab is not but and lab.playing]:
        own = {id(parameter) for parameter in model.parameters()}
        for lab in others:
            if own & {id(parameter) for parameter in lab.model.parameters()}:
                lab.pause()


async def _play(reference: weakref.ref[Any]) -> None:
    """The lab is held weakly: one that nothing refers to any more stops playing."""
    task = asyncio.current_task()
    try:
        while _play_a_slice(reference(), task):
            await asyncio.sleep(BREATH_SECONDS)
    finally:
        if (lab := reference()) is not None and lab._task is task:
            lab._task, lab._playing = None, False
            _playing.discard(lab)
            lab._notify()


def _play_a_slice(lab: Any, task: Any) -> bool:
    if lab is None or lab._task is not task or not lab.playing:
        return False
    try:
        lab._train(lambda: False, seconds=SLICE_SECONDS)
    except KeyboardInterrupt:
        return False
    except Exception as error:
        lab._error = error
        if not lab._observers:
            logging.getLogger("labkit").error("Play stopped (see lab.error): %s", error)
        return False
    return bool(lab.playing)
