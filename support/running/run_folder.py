"""A run's folder: one owner at a time, a safe point to go on from, and a finished model that is never lost."""

import json
import math
import os
import shlex
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn
from torch.optim import Optimizer

from config import Config
from support.formats.export import adapter_files, export, export_adapter, model_files
from support.formats.model_folders import check_same_code, open_adapter, open_weights
from support.reading.datasets import file_digests
from support.reading.kinds import HEADER
from support.running import checkpoint, metrics, resuming
from support.running.config_text import as_toml, show
from support.running.coordination import check_agreement, check_shared, on_first_rank
from support.running.messages import Mistake, command, say, writing
from support.running.plan import Plan

PRIVATE_FILE = "private_data.json"  # what a private run must know of its data to resume. It is part of no model


class RunFolder(ExitStack):
    """All ranks hold it in a `with`. `checkpoint` is the one to go on from, if any, and `step` the last step taken."""

    def __init__(self, config: Config) -> None:
        """The keys that are on auto get the values that they had when the run began."""
        super().__init__()
        self.config = config
        self.path = config.folder
        self.on_auto = [key for key, value in config.flat().items() if value is None]
        self.infos = {info["step"]: info for info in checkpoint.manifests(self.path).values()}
        branch = config.train.resume_from
        stored = list(self.infos.values()) or (resuming.infos_at(branch) if branch else [])
        self.info: dict[str, Any] = stored[-1] if stored else {}
        if self.info:
            resuming.recall(config, self.info, is_branch=not self.infos)
        self.checkpoint: Path | None = None
        self.step = 0

    def __enter__(self) -> "RunFolder":
        on_first_rank(self._claim)
        check_shared(self.path)
        return self

    def _claim(self) -> None:
        """Hold the folder until the process ends, however it ends."""
        settings = self.path / "config.toml"
        is_ours = self.infos or (settings.is_file() and settings.read_bytes().startswith(HEADER.encode()))
        for name in ("config.toml", "metrics.jsonl", "model", "adapter"):
            if (self.path / name).exists() and not is_ours:
                raise Mistake(f"{self.path} holds a {name} that is not a run's; choose another train.out_dir")
        if not self.path.exists():
            self.path.mkdir(parents=True)
            self.callback(self._leave_nothing_if_refused)
        try:
            self.enter_context(FileLock(self.path / ".lock").acquire(blocking=False))
        except Timeout:
            raise Mistake(f"another run is using {self.path}; stop it, or choose another train.out_dir") from None
        self.handle = self.enter_context((self.path / ".lock").open("rb"))

    def _leave_nothing_if_refused(self) -> None:
        with suppress(OSError):
            if not (self.path / "config.toml").exists():
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def _whereabouts(self) -> Path:
        """Linux tells where an open file is now, so there a run follows its folder if that is renamed."""
        now = Path(os.path.realpath(f"/proc/self/fd/{self.handle.fileno()}"))
        return now.parent if now.name == ".lock" and now.parent != self.path.resolve() else self.path

    @property
    def result(self) -> Path:
        return self.path / ("adapter" if self.config.has_lora else "model")

    # Before the first step.

    def find_start(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        """Find the folder's newest whole checkpoint, or else train.resume_from, and check that `plan` fits it."""
        config = self.config
        self.plan = plan
        self._describe_run(dtype, device)
        found = checkpoint.find_newest(self.path, on_all_ranks=True)
        if not found and self.result.exists():
            raise Mistake(f"{self.path} holds a finished run; choose another train.out_dir")
        if not found and not config.train.resume_from:
            return
        self.checkpoint, self.info = found or _find_branch_point(config.train.resume_from)
        self.step = self.info["step"]
        if config.privacy.is_on and found:
            with suppress(FileNotFoundError, ValueError):
                known = json.loads((self.path / PRIVATE_FILE).read_bytes())
                self.info["identity"]["the training data"] = known["data"]
            # What a damaged checkpoint showed of the data is spent, so its steps are not taken a second time.
            self.step = max(map(checkpoint.step_of, self.path.glob("checkpoints/*step_*[0-9+]")))
        changes = resuming.differences(plan.shape, self.facts, self.info)
        if found:
            self.facts["origin"] = self.info.get("origin")
            resuming.check_resume(config, changes, self.checkpoint, self.info)
        else:
            self.facts["origin"] = {"path": config.train.resume_from, "checksums": checkpoint.digest(self.info)}
            check_agreement({"train.resume_from": checkpoint.digest(checkpoint.read_manifest(self.checkpoint))})
            resuming.check_branch(config, changes, plan.tokenizer, self.checkpoint, self.info)
        check_same_code(self.checkpoint)
        if self.step >= plan.steps:
            self._check_is_finished(is_branch=not found)

    def _describe_run(self, dtype: torch.dtype, device: torch.device) -> None:
        """`files` make each checkpoint a model of its own, and `facts` go into its manifest."""
        config = self.config
        plan = self.plan
        settings = config.flat()
        if config.has_lora and plan.initial:
            self.files = adapter_files(config.model.init, plan.initial, plan.tokenizer, vars(config.lora))
        else:
            declared = plan.initial.declared if plan.initial else None
            self.files = model_files(plan.shape, plan.tokenizer, dtype, config.quant.mode == "bitnet", declared)
        identity = {key: settings[key] for key in resuming.DATA_KEYS + resuming.STATE_KEYS} | plan.identity
        if not config.has_lora:  # frozen weights are read afresh, in whatever dtype suits the device
            identity["the dtype that the weights are stored in"] = str(dtype)
        if not config.model.init:
            identity["train.output_init"] = config.train.output_init
        validation = [[plan.val.fingerprint, len(plan.val)], config.train.eval_rows] if len(plan.val) else None
        self.facts: dict[str, Any] = {"steps": plan.steps, "device": device.type, "validation": validation}
        self.facts |= {"identity": identity, "settings": settings}
        self.facts["files"] = {} if config.privacy.is_on else file_digests(plan.train)

    def _changed_settings(self) -> dict[str, str]:
        stored = self.info.get("settings", {})
        changed = {key: now for key, now in self.config.flat().items() if stored.get(key, now) != now}
        return {key: f"{key} was {show(stored[key])} and is now {show(now)}" for key, now in changed.items()}

    def _check_is_finished(self, is_branch: bool) -> None:
        """No step is left to take, so the result must be the one that these settings would have given."""
        planned = self.info.get("steps") or self.info["settings"]["train.steps"] or self.step
        if is_branch:
            raise Mistake(f"cannot branch from {self.checkpoint}: this run ends at step {self.plan.steps}; lengthen it")
        if planned != self.plan.steps:
            decay = self.step // 5 + 1
            flags = "--train.steps", self.step + decay, "--schedule.name", "wsd", "--schedule.decay", decay
            raise Mistake(
                f"{self.path} has taken {self.step} of its {planned} steps, so it cannot end at {self.plan.steps}. "
                f"To decay its rate early, branch:\n  {self._branch(self.checkpoint, *flags)}"
            )
        for key, change in self._changed_settings().items():
            if key.startswith(("optim.", "schedule.")):
                raise Mistake(f"{self.path} has finished, and {change}. Give each run its own train.out_dir")
        say(f"This run has finished its {self.step} steps. Raise train.steps to train on.")
        on_first_rank(self._rewind_log)

    def begin(self) -> None:
        """Record the settings, and move aside what the coming steps would otherwise replace."""
        for key, change in self._changed_settings().items():
            if key not in ("train.out_dir", "train.resume_from"):
                say(f"note: {change}")
        decayed = [step for step, info in self.infos.items() if info.get("starts_decay") and step < self.step]
        if decayed and self.plan.steps > self.info.get("steps", math.inf):
            smooth = self._branch(self.path / f"checkpoints/step_{decayed[-1]}", "--train.steps", self.plan.steps)
            say(f"note: the rate had begun to decay, and now rises again. To go on from before the decay:\n  {smooth}")
        for step, info in list(self.infos.items()):
            if step > self.info.get("step", 0):
                del self.infos[step]
            elif "validation" not in info and not self._changed_settings().keys() & {"data.val", "train.eval_rows"}:
                info["validation"] = self.facts["validation"]  # the first checkpoints did not record their rows
        on_first_rank(self._write_start)

    def _write_start(self) -> None:
        self._write("config.toml", as_toml(self.config.flat(), self.on_auto))
        if self.config.privacy.is_on:
            self._write(PRIVATE_FILE, json.dumps({"version": 1, "data": self.plan.identity["the training data"]}))
        for folder in checkpoint.find_all(self.path):
            if checkpoint.step_of(folder) > self.info.get("step", 0):
                checkpoint.set_aside(folder, f"damaged_{folder.name}")
        if self.result.exists():
            checkpoint.set_aside(self.result, f"{self.result.name}_after_step_{self.step}")
        self._rewind_log()

    def _write(self, name: str, text: str) -> None:
        with writing(self.path / name):
            (self.path / "config.partial").write_text(text, encoding="utf-8")
            (self.path / "config.partial").replace(self.path / name)

    def _rewind_log(self) -> None:
        """A branch's curves begin at step 1, as those of an unbroken run do."""
        source = self.checkpoint.resolve().parent.parent if self.checkpoint and not self.infos else self.path
        row = self.info.get("row") if self.info.get("step") == self.step else None
        metrics.rewind(source / "metrics.jsonl", self.path / "metrics.jsonl", self.step, row)

    # During the run, and after it.

    def save(
        self, step: int, model: nn.Module, optimizer: Optimizer, row: metrics.Row, health: Any, starts_decay: bool
    ) -> None:
        """`row` is what the step logs, and `health` the loss of these weights, if that is known."""
        self.path = on_first_rank(self._whereabouts)
        is_guessing = health and health > 0.999 * math.log(self.plan.shape.vocab_size)
        self.info = {"step": step, "row": row, "health": None if is_guessing else health, "starts_decay": starts_decay}
        self.info |= {key: row.get(key) for key in ("val_loss", "tokens", "seconds")} | self.facts
        if self.config.privacy.is_on:
            self.info["identity"] = self.facts["identity"].copy()
            del self.info["identity"]["the training data"]
        folder = self.path / "checkpoints" / f"step_{step}"
        checkpoint.save(folder, checkpoint.training_state(model, optimizer), self.info, self.files)
        self.checkpoint = folder
        self.step = step
        self.infos[step] = self.info
        on_first_rank(lambda: checkpoint.prune(folder.parent, self.infos))

    def finish(self) -> Path:
        """Turn the last checkpoint into the result. This process has just written or checked it."""
        assert self.checkpoint
        if not self.result.exists():
            for leftover in self.path.glob(".*.partial-*"):
                shutil.rmtree(leftover)
            if self.config.has_lora:
                export_adapter(open_adapter(self.checkpoint, verify=False), self.files, self.result)
            else:
                export(open_weights(self.checkpoint, verify=False), self.result)
        arguments = [str(self.path), *(["--chat"] if isinstance(self.plan.prompt, list) else ["--prompt", "The"])]
        if sum(file.stat().st_size for file in self.result.iterdir()) > 4 * 2**30:
            arguments += ["--dtype", "bf16"]  # fp32 weights are exported as they are, to lose nothing
        say(f"The model is in {self.result}. Try it:\n  {command('generate')} {shlex.join(arguments)}")
        return self.result

    def way_back(self) -> str:
        """After a blow-up."""
        if self.config.privacy.is_on:
            return "Lower optim.lr and resume. A private run cannot go back, since that would spend its budget twice"
        again = f"The same command goes on from step {self.step}, past this batch. " * bool(self.infos)
        step = checkpoint.last_healthy(self.infos)
        healthy = self.path / f"checkpoints/step_{step}" if step else self.config.train.resume_from
        if not healthy:
            return f"{again}There is no healthy checkpoint: start again in another train.out_dir, with a lower optim.lr"
        settings = self.infos[step]["settings"] if step else self.facts["settings"]
        flags = [word for key in ("optim.lr", "schedule.final_lr") for word in (f"--{key}", f"{settings[key] / 2:g}")]
        return f"{again}To go back to a healthy checkpoint, with a lower rate:\n  {self._branch(healthy, *flags)}"

    def _branch(self, source: object, *flags: object) -> str:
        """The command that starts a new folder from a checkpoint of this run."""
        names = (Path(f"{self.path.resolve()}-branch{number}") for number in range(1, 10**6))
        new = next(name for name in names if not name.exists())
        words = ["--config", self.path / "config.toml", "--train.resume_from", source, "--train.out_dir", new, *flags]
        return f"{command('train')} {shlex.join(map(str, words))}"


def _find_branch_point(source: str) -> tuple[Path, dict[str, Any]]:
    folder = Path(source).expanduser()
    if (folder / checkpoint.MANIFEST).exists():
        return folder, checkpoint.verify(folder, on_all_ranks=True)
    found = checkpoint.find_newest(folder, on_all_ranks=True)
    if not found:
        raise Mistake(
            f"train.resume_from: {source} is not a checkpoint, such as RUN/checkpoints/step_1000. "
            "To start from a model's weights alone, use model.init"
        )
    return found
