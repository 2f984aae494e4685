"""Recording an env as it is played."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.envs.proxy import Proxy
from asyncrl.envs.source import EnvSource
from asyncrl.errors import SettingsError, require_extra

FRAMES_PER_SECOND = 30  # where the env doesn't say


@contextmanager
def filmed(source: EnvSource, path: Path) -> Iterator[EnvSource]:
    """A source of one env, whose every reset and step adds a frame to the file."""
    require_extra("video", "imageio_ffmpeg")
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise SettingsError(f"a video's name must end in .mp4 or .gif, unlike {path}")
    if source.is_async or (source.size and not source.is_team):
        raise SettingsError(f"env {source.name} is async or a vector env, which can't be recorded")
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("ab").close()  # ffmpeg would only say so after the first frames
        if not existed:
            path.unlink()
    except OSError as error:
        raise SettingsError(f"can't write {path}: {error.strerror}") from error
    film = _Film(path)

    def make() -> _Filmed:
        try:
            return _Filmed(source.require_envs("a video")(render_mode="rgb_array"), film)
        except TypeError as error:
            if "render_mode" not in str(error):
                raise
            raise SettingsError("to be recorded, its factory must take render_mode") from None

    try:
        yield replace(source, factory=make)
    finally:
        film.close()


class _Film:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: Any = None

    def add(self, frame: Any, rate: float) -> None:
        import imageio_ffmpeg

        frame = np.ascontiguousarray(frame)
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
            raise SettingsError("its render() must return an RGB picture in rgb_array mode")
        if self._writer is None:
            is_gif = self._path.suffix.lower() == ".gif"
            self._writer = imageio_ffmpeg.write_frames(
                str(self._path.absolute()),
                size=(frame.shape[1], frame.shape[0]),
                fps=rate,
                macro_block_size=2,
                ffmpeg_log_level="error",
                **({"codec": "gif", "pix_fmt_out": "rgb8"} if is_gif else {}),
            )
            self._writer.send(None)
        self._writer.send(frame)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class _Filmed(Proxy):
    def __init__(self, env: Any, film: _Film) -> None:
        super().__init__(env)
        self._film = film
        self._rate = getattr(env, "metadata", {}).get("render_fps") or FRAMES_PER_SECOND

    def reset(self, **arguments: Any) -> Any:
        return self._shoot(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return self._shoot(self.env.step(action))

    def _shoot(self, result: Any) -> Any:
        self._film.add(self.env.render(), self._rate)
        return result
