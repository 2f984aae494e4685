"""Language models as files: Hugging Face folders, zips of them, and asyncrl's checkpoints."""

import io
import os
import re
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import IO, Any

import torch

from asyncrl.errors import CheckpointError
from asyncrl.files import PARTIAL, PathLike
from asyncrl.language.loading import (
    learned_tensors,
    load_for_weights,
    load_model,
    load_tokenizer,
    no_progress_bars,
    set_weights,
)
from asyncrl.models.checkpoint import LATEST, Checkpoint, Place, acting_weights

CPU = torch.device("cpu")
ZIP_START = b"PK\x03\x04"
MOST_EXPANSION = 100  # of a zip's bytes; weights hardly compress
CONFIG = "config.json"
OWN_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|chat_template\.jinja")


def write_folder(model: Any, tokenizer: Any, path: object) -> None:
    """Each file replaces its namesake only once all are whole. Others there are left alone."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"path must be a folder or a binary stream, not {path!r:.80}")
    folder = Path(path).expanduser()
    if (folder / LATEST).exists():
        raise CheckpointError(f"{folder} holds a run; save the model in a folder of its own")
    if hasattr(model, "merge_and_unload"):
        model = deepcopy(model).merge_and_unload()
    partial = folder / f".{secrets.token_hex(8)}{PARTIAL}"
    with _blamed(f"can't write {folder}"):
        try:
            partial.mkdir(parents=True)
            with no_progress_bars():
                model.save_pretrained(partial)
            tokenizer.save_pretrained(partial)
            # An earlier model's, which transformers would open along with this one.
            stale = {file for file in folder.iterdir() if OWN_FILES.fullmatch(file.name)}
            stale = stale if (folder / CONFIG).exists() else set()
            for file in partial.iterdir():
                stale.discard(file.replace(folder / file.name))
            for file in stale:
                file.unlink()
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def write_zip(model: Any, tokenizer: Any, stream: IO[bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_folder(model, tokenizer, folder)
        with (
            _blamed("a model needs an open binary stream"),
            zipfile.ZipFile(stream, "w") as archive,
        ):
            for file in sorted(Path(folder).rglob("*")):
                archive.write(file, file.relative_to(folder))


def read_model(place: Place, tokenizer: Any, base: PathLike | None) -> tuple[Any, Any]:
    """The model in 32 bits, and its tokenizer unless another, or another's name, is given."""

    def with_tokenizer(model: Any, name: PathLike) -> tuple[Any, Any]:
        wanted = name if tokenizer is None else tokenizer
        return model, load_tokenizer(wanted) if isinstance(wanted, str | os.PathLike) else wanted

    if isinstance(place, str | os.PathLike):
        place = os.path.expanduser(place)
        if not os.path.isfile(place) and not Path(place, LATEST).exists():
            return with_tokenizer(load_model(place, CPU, is_frozen=True), place)
        is_zip = zipfile.is_zipfile(place) and not place.endswith(".safetensors")
    else:
        with _blamed("a model needs an open binary stream"):
            place = io.BytesIO(place.read())
        is_zip = place.getvalue().startswith(ZIP_START)
    if is_zip:
        with _unzipped(place) as folder:
            return with_tokenizer(load_model(folder, CPU, is_frozen=True), folder)
    saved = Checkpoint.read(place)
    if (language := saved.model.language) is None:
        raise CheckpointError(f"{saved.name} holds no language model; use asyncrl.load")
    model = load_for_weights(name := base or language.name, language.lora_rank, CPU)
    set_weights(learned_tensors(model), acting_weights(saved.tensors))
    return with_tokenizer(model.merge_and_unload() if language.lora_rank else model, name)


@contextmanager
def _unzipped(place: str | io.BytesIO) -> Iterator[str]:
    size = os.path.getsize(place) if isinstance(place, str) else len(place.getvalue())
    with tempfile.TemporaryDirectory() as folder:
        with _blamed("the zip is not one of a model's folder"), zipfile.ZipFile(place) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_EXPANSION * size:
                raise ValueError(f"it would grow more than {MOST_EXPANSION} times")
            archive.extractall(folder)
            configs = sorted(Path(folder).rglob(CONFIG), key=lambda path: len(path.parts))
            if not configs:
                raise ValueError(f"it has no {CONFIG}")
        yield str(configs[0].parent)


@contextmanager
def _blamed(meaning: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{meaning} ({error})") from error
