"""A run's folder: one owner at a time, a safe point to resume from, and a finished model that is never lost."""

import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn
from torch.optim import Optimizer

import checkpoint
from cli import command
from config import HEADER, Config, show
from convert_weights import adapter_files, export, export_adapter, model_files, open_adapter, open_weights
from inputs import Inputs

# With another value for one of these, the saved step or the saved state would mean something else.
FIXED_KEYS = ("data.seq_len", "data.shuffle", "train.batch_size", "train.seed", "optim.name", "quant.mode",
              "lora.rank", "lora.alpha", "lora.targets", "privacy.noise_multiplier")  # fmt: skip


@contextmanager
def claim(config: Config) -> Iterator[None]:
    """Hold the folder until the process ends, however it ends."""
    folder = Path(config.train.out_dir or "").expanduser()
    settings, is_new = folder / "config.toml", not folder.exists()
    is_ours = settings.is_file() and settings.read_bytes().startswith(HEADER.encode())
    for name in ("config.toml", "metrics.jsonl", "model", "adapter"):
        if (folder / name).exists() and not is_ours and not checkpoint.find_all(folder):
            raise FileExistsError(f"{folder} holds a {name} that is not a run's; choose another train.out_dir")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise OSError(f"another run is using {folder}; stop it, or choose another train.out_dir") from None
    try:
        with lock:
            yield
    finally:
        if is_new and not settings.exists():  # refused before it began, so leave nothing behind
            with suppress(OSError):
                (folder / ".lock").unlink(missing_ok=True)
                folder.rmdir()


class RunFolder:
    def __init__(self, config: Config, inputs: Inputs, dtype: torch.dtype) -> None:
        self.config, self.path = config, Path(config.train.out_dir or "").expanduser()
        self.result = self.path / ("adapter" if config.lora.rank else "model")
        self.is_chat = isinstance(inputs.prompt, list)
        # These make each checkpoint a model of its own.
        if config.lora.rank and inputs.initial:
            self.files = adapter_files(config.model.init, inputs.initial, inputs.tokenizer, vars(config.lora))
        else:
            self.files = model_files(inputs.shape, inputs.tokenizer, dtype, config.quant.mode == "bitnet")
        self.identity = {key: config.flat()[key] for key in FIXED_KEYS} | inputs.identity()
        self.identity["the dtype that the weights are stored in"] = str(dtype)
        checkpoint.check_shared(self.path)
        found = checkpoint.find_newest(self.path, on_all_ranks=True)
        self.newest = found[0] if found else None
        self.info: dict[str, Any] = found[1] if found else {"step": 0}
        self.step: int = self.info["step"]
        if self.newest is None and self.result.exists():
            raise FileExistsError(f"{self.path} holds a finished run; choose another train.out_dir")
        for key, value in self.identity.items():
            if (before := self.info.get("identity", {}).get(key, value)) != value:
                change = f"{key} has changed"
                if "." in key:  # a setting, and not a hash
                    change += f" from {show(before)} to {show(value)}"
                if key.startswith("privacy"):
                    change += ", and this run's privacy budget is spent on its first plan"
                raise ValueError(f"cannot resume {self.path}: {change}. Undo that, or choose another train.out_dir")

    def begin(self) -> None:
        """Record the settings, and move aside what the coming steps would otherwise replace."""
        for key, value in self.config.flat().items():
            if (before := self.info.get("settings", {}).get(key, value)) != value:
                print(f"note: {key} was {show(before)} and is now {show(value)}", file=sys.stderr)
        (self.path / "config.partial").write_text(self.config.to_toml(), encoding="utf-8")
        (self.path / "config.partial").replace(self.path / "config.toml")
        for folder in checkpoint.find_all(self.path):
            if int(folder.name[5:]) > self.step:
                checkpoint.set_aside(folder, f"damaged_{folder.name}")
        if self.result.exists():
            checkpoint.set_aside(self.result, f"{self.result.name}_after_step_{self.step}")

    def save(self, step: int, model: nn.Module, optimizer: Optimizer, **info: Any) -> None:
        info = {"step": step, **info, "identity": self.identity, "settings": self.config.flat()}
        state = checkpoint.training_state(model, optimizer)
        checkpoint.save(self.path, state, info, self.files, self.config.train.keep_checkpoints)

    def finish(self) -> None:
        """Turn the last checkpoint into the result. One rank does this, a shard at a time."""
        if not self.result.exists():
            for leftover in self.path.glob(".*.partial-*"):
                shutil.rmtree(leftover)
            if self.config.lora.rank:
                export_adapter(open_adapter(self.path), self.files, self.result)
            else:
                export(open_weights(self.path), self.result)
        arguments = f"{shlex.quote(str(self.path))} {'--chat' if self.is_chat else '--prompt The'}"
        print(f"The model is in {self.result}. Try it:\n  {command('generate')} {arguments}", file=sys.stderr)
