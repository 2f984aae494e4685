"""A child process's second thread, which works even while an env blocks the first."""

import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

PULSE_SECONDS = 0.1
ORPHAN_SECONDS = 2.0  # to close its envs, once the parent has died
_CALLERS_OF_ENVS = {
    "asyncrl.acting.actor",
    "asyncrl.acting.conversations",
    *(f"asyncrl.envs.{module}" for module in ("adapters", "masks", "source", "teams", "vectors")),
}


class Watchdog(threading.Thread):
    """Ends this process, and all that it started, when its parent dies or an env call hangs."""

    def __init__(
        self, parent: int, folder: str, limit: float, last_words: Callable[[str], None]
    ) -> None:
        super().__init__(daemon=True)
        self._parent = parent
        self._folder = folder
        self._limit = limit
        self._last_words = last_words
        self.served = threading.Event()

    def run(self) -> None:
        call, seconds = None, 0.0  # counted, not clocked: a suspended process isn't a hung env
        while os.getppid() == self._parent:
            time.sleep(PULSE_SECONDS)
            with suppress(OSError):
                os.utime(pulse_file(self._folder, os.getpid()))
            innermost = sys._current_frames().get(threading.main_thread().ident or 0)
            if innermost is None:  # the interpreter is shutting down
                continue
            previous, call = call, _env_call(innermost)
            seconds = seconds + PULSE_SECONDS if call is not None and call is previous else 0.0
            if call is not None and seconds > self._limit:
                stack = "".join(traceback.format_stack(innermost, limit=5))
                self._last_words(
                    f"was stopped: its env's {call.f_code.co_name} had blocked for "
                    f"{self._limit:g} s; if that is normal, raise Limits(unresponsive=). "
                    f"It was at:\n{stack}"
                )
                break
        else:
            self.served.wait(ORPHAN_SECONDS)
            shutil.rmtree(self._folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def pulse_file(folder: str, pid: int) -> Path:
    """Its time shows the parent that a process is not frozen."""
    return Path(folder, f"{pid}.pulse")


def _env_call(innermost: FrameType) -> FrameType | None:
    """The frame of the call into an env that is under way. Each call has a frame of its own."""
    callee = None
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_globals.get("__name__") in _CALLERS_OF_ENVS:
            return callee
        callee = frame
    return None
