"""Single files of a model's folder: tensors that are read one at a time and written by shards, and checked JSON."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from support.formats.hub import check_present
from support.running.messages import Mistake, say

VERSION = 1  # of the JSON files that we write
SAFETENSORS_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
DERIVED = ("rope.freqs", "rotary_emb.inv_freq")  # tables that some files store, and that we compute


@dataclass(frozen=True)
class Stored:
    """A tensor on disk. `read` maps its file afresh, so its pages leave memory as soon as the result is dropped."""

    shape: torch.Size
    dtype: Any  # torch's, or the name of one that we do not read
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


def read_json(path: Path, is_optional: bool = False) -> dict[str, Any]:
    if is_optional and not path.exists():
        return {}
    check_present(path)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Mistake(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise Mistake(f"{path} does not hold a JSON object")
    return document


def setting(document: dict[str, Any], key: str, kind: Any, path: Path, default: Any = None) -> Any:
    """document[key], checked to be of `kind` and, if it is a number, one that torch can hold."""
    value: Any = default if document.get(key) is None else document[key]
    if value is None:
        raise Mistake(f'{path}: "{key}" is missing')
    is_of_kind = type(value) is kind or (kind is float and type(value) is int)
    limit = {int: 2**63, float: torch.finfo(torch.float32).max}.get(kind)
    if not is_of_kind or (limit and not 0 <= value < limit):
        wanted = f"{kind.__name__} from 0 to {limit:.2g}" if limit else kind.__name__
        raise Mistake(f'{path}: "{key}" is {value!r:.40}, which cannot be right; its type is {wanted}')
    return kind(value)


def first_present(folder: Path, names: list[str]) -> Path | None:
    """Of several files that may each hold the weights, the one that transformers or PEFT would take."""
    paths = [folder / name for name in names if (folder / name).exists()]
    for other in paths[1:]:
        if other.stat().st_mtime > paths[0].stat().st_mtime:
            say(f"note: reading {paths[0]}, as transformers would, though {other.name} is newer")
    return paths[0] if paths else None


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


def open_file(path: Path) -> dict[str, Stored]:
    """The tensors in a safetensors file or in one of torch's."""
    check_present(path)
    is_safetensors = path.suffix == ".safetensors"

    def read(name: str) -> Tensor:
        return safe_open(path, "pt").get_tensor(name) if is_safetensors else _load_pickle(path)[name].detach()

    if is_safetensors:
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise Mistake(f"{path} is damaged or cut short: {error}") from None
        entries = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        layout: dict[str, Any] = {name: (entry.get_shape(), entry.get_dtype()) for name, entry in entries.items()}
    else:
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in _load_pickle(path).items()}
    return {
        name: Stored(torch.Size(shape), SAFETENSORS_DTYPES.get(dtype, dtype), partial(read_finite, read, name, path))
        for name, (shape, dtype) in layout.items()
        if not name.endswith(DERIVED)
    }


def _write_shard(shard: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(shard, path, {"format": "pt"})
    except SafetensorError as error:  # a full disk
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and lets only the owner read


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """Write STEM.safetensors, or numbered shards and their index, with one shard in memory at a time."""
    shard: dict[str, Tensor] = {}
    numbers = {}  # of each tensor's shard
    count = 1
    total_size = 0
    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > shard_bytes:
            _write_shard(shard, folder / f"shard-{count}")
            shard.clear()
            count += 1
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)  # which shares no memory and maps no file
        numbers[name] = count
        total_size += tensor.nbytes
    _write_shard(shard, folder / (f"shard-{count}" if count > 1 else f"{stem}.safetensors"))
    if count > 1:
        files = {number: f"{stem}-{number:05}-of-{count:05}.safetensors" for number in numbers.values()}
        for number, file in files.items():
            (folder / f"shard-{number}").rename(folder / file)
        index = {"metadata": {"total_size": total_size}, "weight_map": {name: files[n] for name, n in numbers.items()}}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
