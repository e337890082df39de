"""Single files of a model's folder: tensors that are read and written one at a time, and checked JSON."""

import json
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from support.running.messages import Mistake

VERSION = 1  # of the JSON files that we write
SAFETENSORS_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
DERIVED = ("rope.freqs", "rotary_emb.inv_freq")  # tables that some files store, and that we compute


@dataclass(frozen=True)
class Stored:
    """A tensor on disk. `read` maps its file afresh, so its pages leave memory as soon as the result is dropped."""

    shape: torch.Size
    dtype: torch.dtype | str
    read: Callable[[], Tensor]


def is_finite(tensor: Tensor) -> bool:
    """A NaN or an infinity shows in the least or the greatest value, and finding those takes no memory."""
    return tensor.numel() == 0 or all(extreme.isfinite() for extreme in tensor.aminmax())


def read_finite(read: Callable[[str], Tensor], name: str, where: object) -> Tensor:
    tensor = read(name)
    if not is_finite(tensor):
        raise Mistake(
            f"{where}: {name} holds values that are not finite (NaN or infinity). "
            "The run that made it has diverged, or the file is damaged; use an earlier checkpoint"
        )
    return tensor


def _check_present(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise Mistake(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    _check_present(path)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Mistake(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise Mistake(f"{path} does not hold a JSON object")
    return document


def setting(document: dict[str, Any], key: str, kind: Any, path: Path, default: Any = None) -> Any:
    """document[key], checked to be of `kind` and, if it is a number, of a sane size."""
    value: Any = document.get(key)
    if value is None and default is not None:
        return default
    if value is None:
        raise Mistake(f'{path}: "{key}" is missing')
    is_of_kind = type(value) is kind or (kind is float and type(value) is int)
    limit = {int: 2**30, float: 2**63}.get(kind)
    if not is_of_kind or (limit and not 0 <= value < limit):
        raise Mistake(f'{path}: "{key}" is {value!r:.40}, which cannot be right')
    return kind(value)


def _load_pickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise Mistake(f"{path} is damaged, or holds more than tensors and could run code; it is refused") from None
    except Exception as error:  # a broken pickle can raise anything
        raise Mistake(f"{path} is damaged or cut short: {str(error).partition('. ')[0]}") from None
    if not isinstance(tensors, dict) or not all(type(k) is str and isinstance(t, Tensor) for k, t in tensors.items()):
        raise Mistake(f"{path} holds more than named tensors; it is refused")
    return tensors


def _safetensors_layout(path: Path) -> dict[str, tuple[Any, Any]]:
    try:
        opened = safe_open(path, "pt")
    except SafetensorError as error:
        raise Mistake(f"{path} is damaged or cut short: {error}") from None
    layout = {}
    for name in opened.keys():  # noqa: SIM118
        entry = opened.get_slice(name)
        layout[name] = entry.get_shape(), SAFETENSORS_DTYPES.get(entry.get_dtype(), entry.get_dtype())
    return layout


def open_file(path: Path) -> dict[str, Stored]:
    """The tensors in a safetensors file or in one of torch's."""
    _check_present(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"

    def read(name: str) -> Tensor:
        return safe_open(path, "pt").get_tensor(name) if is_safetensors else _load_pickle(path)[name].detach()

    if is_safetensors:
        layout = _safetensors_layout(path)
    else:
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in _load_pickle(path).items()}
    return {
        name: Stored(torch.Size(shape), dtype, partial(read_finite, read, name, path))
        for name, (shape, dtype) in layout.items()
        if not name.endswith(DERIVED)
    }


# Writing. The safetensors library wants all of a file's tensors in memory at once, because the header that lists them
# comes first. Here each tensor's bytes wait on disk until their file is complete.


class _Waiting(NamedTuple):
    name: str
    layout: Tensor  # on the meta device: a shape and a dtype
    path: Path


def _as_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def _join(waiting: list[_Waiting], path: Path) -> None:
    """The format: the header's length in 8 bytes, the header as JSON, and the tensors' bytes without gaps."""
    waiting = sorted(waiting, key=lambda entry: -entry.layout.itemsize)  # the widest first, so that all are aligned
    dtype_names = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, layout, _ in waiting:
        end = start + layout.nbytes
        header[name] = {"dtype": dtype_names[layout.dtype], "shape": list(layout.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in waiting:
            with entry.path.open("rb") as content:
                shutil.copyfileobj(content, file, 2**22)
            entry.path.unlink()


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """Write STEM.safetensors, or numbered shards and their index, with one tensor in memory at a time."""
    shards: list[list[_Waiting]] = [[]]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, tensor in tensors:
            if shards[-1] and sum(entry.layout.nbytes for entry in shards[-1]) + tensor.nbytes > shard_bytes:
                _join(shards[-1], Path(scratch, f"shard-{len(shards)}"))
                shards.append([])
            path = Path(scratch, f"tensor-{len(shards[-1])}")
            path.write_bytes(_as_bytes(tensor))
            shards[-1].append(_Waiting(name, tensor.to("meta"), path))
            del tensor  # before the next one is read
        _join(shards[-1], Path(scratch, f"shard-{len(shards)}"))

        if len(shards) == 1:
            Path(scratch, "shard-1").rename(folder / f"{stem}.safetensors")
            return
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            Path(scratch, f"shard-{number}").rename(folder / file)
            weight_map |= {entry.name: file for entry in shard}
    total_size = sum(entry.layout.nbytes for shard in shards for entry in shard)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
