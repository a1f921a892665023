"""Find, identify and run a sentence-transformers model. Only `embed` and `width_of` import torch."""

import os
import re
import threading
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.graph.dataflow.tasks import Needs
from raygnn.graph.format.schema import TextEncoder
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.units import MB
from raygnn.storage import fingerprints

_BATCH_SIZE = 32
_LIBRARY_BYTES = 900 * MB  # torch, transformers and a batch's activations
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")  # The second kind counts only without the first.
_OTHER_FILES = ("*.json", "*.txt", "*.model")
_EXPORTS = ("onnx", "openvino")
_SETTINGS = re.compile(r"modules\.json|(sentence_bert_)?config\.json|tokenizer\.json")
_in_use = threading.Lock()  # A tokenizer cannot be shared between threads.


def text_encoder(model: str) -> TextEncoder:
    """Return the encoder for a model's name or folder. A model that is not on this machine yet is downloaded."""
    return TextEncoder("text", model, digest_of(folder_of(model)))


def folder_of(model: str, *, download: bool = True) -> Path:
    """Return the folder that has a model's files."""
    if find_spec("sentence_transformers") is None:
        raise InputError(
            "encoding: text needs sentence-transformers. Run pip install 'raygnn[text]', or set encoding: words"
        )
    if Path(model).is_absolute():
        if not _weights_in(Path(model)):
            raise InputError(f"The text model {model} is not a folder with weights. Give one that a model was saved in")
        return Path(model)
    from huggingface_hub import snapshot_download

    names = [model] if "/" in model else [f"sentence-transformers/{model}", model]
    attempts = [(name, weights, True) for name in names for weights in _WEIGHTS]
    attempts += [(name, weights, False) for name, weights, _ in attempts if download]
    causes = []
    for name, weights, is_local in attempts:
        try:
            wanted, unwanted = [f"*{weights}", *_OTHER_FILES], [f"{each}/*" for each in _EXPORTS]
            folder = Path(
                snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted, local_files_only=is_local)
            )
        except Exception as error:  # They may be those of any HTTP library.
            causes += [] if is_local else [str(error).strip().splitlines()[0]]
            continue
        if _weights_in(folder):
            return folder
    raise InputError(
        f"The text model {model!r} cannot be fetched: {excerpt((causes or ['it has no weights here'])[0], 200)}. Check "
        "its name and the network, or save it elsewhere and give its folder as the feature's model"
    )


def files_of(folder: Path) -> dict[str, Path]:
    """Return the files that a model is loaded from, by their names within its folder."""
    found = _weights_in(folder) + [file for pattern in _OTHER_FILES for file in _matching(folder, pattern)]
    return {file.relative_to(folder).as_posix(): file for file in sorted(found)}


def digest_of(folder: Path) -> str:
    """Hash the files that decide what a model computes. Files that some downloads leave out do not count."""
    weights = _weights_in(folder)
    files = {name: file for name, file in files_of(folder).items() if file in weights or _SETTINGS.fullmatch(file.name)}
    return fingerprints.of_value({name: _hash_of(file, file.stat().st_ctime_ns) for name, file in files.items()})


def local_folder(encoder: TextEncoder) -> Path | None:
    """Return the folder of an encoder's model, if this machine has it unchanged."""
    with suppress(InputError):
        folder = folder_of(encoder.model, download=False)
        return folder if digest_of(folder) == encoder.digest else None
    return None


def gives_another_model(model: str, encoder: TextEncoder) -> bool:
    """Tell whether a name or folder is known not to be an encoder's model. One that is gone may have been it."""
    with suppress(InputError):
        return digest_of(folder_of(model, download=False)) != encoder.digest
    return False


def needs_of(encoder: TextEncoder) -> Needs:
    """Return what a task needs in order to run a model. Each node downloads one that is given by name."""
    weights = _weights_in(folder_of(encoder.model))
    files = weights if Path(encoder.model).is_absolute() else ()
    return Needs(_LIBRARY_BYTES + 2 * sum(file.stat().st_size for file in weights), frozenset(files))


def width_of(encoder: TextEncoder) -> int:
    return int(_embedded(encoder, ["width"]).shape[1])


def embed(encoder: TextEncoder, texts: pa.Array, width: int) -> np.ndarray:
    """Return a row for each text, with zeros where it is null. A text that repeats is embedded once."""
    coded, rows = texts.dictionary_encode(), np.zeros((len(texts), width), np.float32)
    if len(coded.dictionary):
        distinct = _embedded(encoder, coded.dictionary.to_pylist())
        rows[np.asarray(texts.is_valid())] = distinct[coded.indices.drop_null().to_numpy()]
    return rows


def _embedded(encoder: TextEncoder, texts: list[str]) -> np.ndarray:
    with _in_use:
        return np.asarray(_loaded(encoder).encode(texts, batch_size=_BATCH_SIZE, show_progress_bar=False))


@lru_cache(2)
def _loaded(encoder: TextEncoder) -> Any:
    if digest_of(folder := folder_of(encoder.model)) != encoder.digest:
        raise InputError(
            f"The text model {encoder.model} has changed on {os.uname().nodename} since it encoded this graph's "
            "text. Restore it, or train again with a folder as the feature's model"
        )
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    shows_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        return SentenceTransformer(str(folder), device="cpu", local_files_only=True, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"The text model {encoder.model} does not load: {excerpt(error, 300)}. Give a sentence-transformers model "
            "that needs no code of its own"
        ) from None
    finally:
        if shows_bars:
            logging.enable_progress_bar()


@lru_cache(256)
def _hash_of(file: Path, changed_ns: int) -> str:
    with file.open("rb") as opened:
        return fingerprints.of_content(opened)


def _matching(folder: Path, pattern: str) -> list[Path]:
    """Return the files in a model's folder and in those of its modules."""
    found = [*folder.glob(pattern), *folder.glob(f"[0-9]*/{pattern}")]
    return [file for file in found if file.is_file()]


def _weights_in(folder: Path) -> list[Path]:
    safe = _matching(folder, _WEIGHTS[0])
    return safe + [file for file in _matching(folder, _WEIGHTS[1]) if file.parent not in {x.parent for x in safe}]
