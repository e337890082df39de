"""A run's folder: one owner at a time, a safe point to resume from, and a finished model that is never lost.

A run is the same run while its `identity` is: the model, the tokenizer, the data, and the keys below. A resume may
change none of that, and a branch into a new folder only what leaves the saved state valid.
"""

import dataclasses
import json
import math
import os
import shlex
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import torch
from filelock import FileLock, Timeout
from torch.optim import Optimizer

import recipe
from config import AUTO, Config, Settings, as_toml, show
from model import Model
from optim import stable_until
from support.formats.export import adapter_files, export, export_adapter, model_files
from support.formats.model_folders import check_same_code, open_adapter, open_weights
from support.reading.datasets import file_digests
from support.reading.files import HEADER
from support.running import checkpoint, code_copy, metrics
from support.running.checkpoint import Info
from support.running.coordination import check_agreement, is_rank_zero, on_rank_zero, together
from support.running.messages import UserError, command, say, writing
from support.running.method import command_for, is_plain, settings_of, source_of
from support.running.metrics import Log, Record
from support.running.plan import PRETRAINED_KEY, Plan
from support.running.resolve import Stored
from support.running.upgrade import UNRECORDED
from tokenizer import load_tokenizer

# These decide which sequences a step gets. A branch may change them, since its state stays valid.
DATA_KEYS = ("data.seq_len", "data.shuffle", "train.batch_size", "train.seed")
# With another value for one of these, the saved state would mean something else.
STATE_KEYS = ("optim.name", "quant.mode", "lora.rank", "lora.alpha", "lora.targets", "privacy.noise_multiplier")
# With another value for one of these, a finished run would have ended with other weights.
RESULT_KEYS = ("optim.", "schedule.", "quant.", "lora.dropout", "privacy.clip", "train.recipe")
CHEAP_TO_SAVE = 50_000_000  # trainable weights: a checkpoint of about half a GB


class RunFolder(ExitStack):
    """All ranks hold it in a `with`. `checkpoint` is the one to resume from, if any, and `step` is its step."""

    log_class = Log

    def __init__(self, given: Config) -> None:
        super().__init__()
        self.path = given.folder
        self.on_auto = [key for key, value in given.flat().items() if value is AUTO]
        self.infos = checkpoint.manifests(self.path)  # of this folder's checkpoints, by step
        infos = self.infos or checkpoint.manifests(given.train.resume_from)
        self.stored = Stored(infos[max(infos)], is_branch=not self.infos) if infos else None
        self.checkpoint: Path | None = None
        self.step = 0

    def __enter__(self) -> Self:
        # Ranks that each saw a disk of their own would train until the first save, and only then fail.
        marker = on_rank_zero(self._claim)
        is_seen = together(lambda: self.path.is_dir() and marker.name in os.listdir(self.path))
        on_rank_zero(marker.rmdir)
        if not all(is_seen):
            raise UserError(f"rank {is_seen.index(False)} does not see {self.path}; put train.out_dir on a shared disk")
        return self

    def _claim(self) -> Path:
        """Hold the folder until the process ends, however it ends. Returns a marker for the other ranks to look for."""
        settings = self.path / "config.toml"
        has_header = settings.is_file() and settings.read_bytes().startswith(HEADER.encode())
        is_a_run = has_header or any(self.path.glob(f"checkpoints/*/{checkpoint.MANIFEST}"))
        for name in ("config.toml", "metrics.jsonl", "model", "adapter", "code", checkpoint.MANIFEST):
            if (self.path / name).exists() and not is_a_run:
                raise UserError(f"{self.path} holds a {name} that is not a run's; choose another train.out_dir")
        if not self.path.exists():
            self.path.mkdir(parents=True)
            self.callback(self._leave_nothing_if_refused)
        try:
            self.enter_context(FileLock(self.path / ".lock").acquire(blocking=False))
        except Timeout:
            raise UserError(f"another run is using {self.path}; stop it, or choose another train.out_dir") from None
        self.lock_file = self.enter_context((self.path / ".lock").open("rb"))
        return Path(tempfile.mkdtemp(prefix=".shared", dir=self.path))

    def _leave_nothing_if_refused(self) -> None:
        with suppress(OSError):
            if not (self.path / "config.toml").exists():
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    @property
    def result(self) -> Path:
        return self.path / ("adapter" if self.config.has_lora else "model")

    # Finding where to start.

    def find_checkpoint(self, config: Config, plan: Plan, device: torch.device) -> None:
        """Find the folder's newest whole checkpoint, or else train.resume_from, and check that it fits this run."""
        self.config = config
        self.plan = plan
        self.files = self._model_files()
        self.sources = code_copy.SOURCES | source_of(plan.method)
        self.identity = self._identity()
        self.facts: Info = {  # for every manifest
            "steps": config.train.steps,
            "device": device.type,
            "validation": [[plan.val.fingerprint, len(plan.val)], config.train.eval_rows] if len(plan.val) else None,
            "settings": config.flat(),
            "typed": [key for key in config.flat() if key not in self.on_auto],
            "origin": {},
            **self.facts_about_the_data(),
        }
        newest = checkpoint.find_newest(self.path, on_all_ranks=True)
        if newest:
            self._resume(*newest)
        elif self.result.exists():
            raise UserError(f"{self.path} holds a finished run; choose another train.out_dir")
        elif config.train.resume_from:
            self._branch(Path(config.train.resume_from).expanduser())
        if self.checkpoint:
            check_same_code(self.checkpoint)

    @property
    def _weight_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.config.train.dtype == "bf16" else torch.float32

    def _model_files(self) -> dict[str, bytes]:
        """The config and the tokenizer, which make each checkpoint a model of its own."""
        config = self.config
        plan = self.plan
        if config.has_lora and plan.pretrained:
            return adapter_files(config.model.init, plan.pretrained, plan.tokenizer, vars(config.lora))
        declared = dict(plan.pretrained.declared) if plan.pretrained else {}
        if plan.is_ours:
            declared[PRETRAINED_KEY] = True
        is_bitnet = config.quant.mode == "bitnet"
        return model_files(plan.model_config, plan.tokenizer, self._weight_dtype, is_bitnet, declared)

    def _identity(self) -> Settings:
        settings = self.config.flat()
        identity = {key: settings[key] for key in DATA_KEYS + STATE_KEYS} | self.plan.identity
        if not self.config.has_lora:  # frozen weights are read afresh, in whatever dtype suits the device
            identity["the dtype that the weights are stored in"] = str(self._weight_dtype)
        if not self.config.model.init:
            identity |= {key: settings[key] for key in ("train.output_init", "train.recipe")}
        return identity

    def facts_about_the_data(self) -> Info:
        return {"identity": self.identity, "files": file_digests(self.plan.train)}

    def _resume(self, newest: Path, info: Info) -> None:
        self.checkpoint = newest
        self.stored = Stored(info, is_branch=False)
        self.step = info["step"]
        self.facts["origin"] = info["origin"]
        if not self._is_origin(self.config.train.resume_from, info["origin"]):
            raise UserError(
                f"cannot resume {self.path}: it did not start from this train.resume_from. Choose a new train.out_dir"
            )
        self.check_resume(info)
        if self.step >= self.config.train.steps:
            self._check_finished(info)
            say(f"This run has finished its {self.step} steps. Raise train.steps to train on.")
            on_rank_zero(lambda: code_copy.report_changes(self.path, self.sources))
            on_rank_zero(self._rewind_log)

    def _is_origin(self, resume_from: str, origin: Info) -> bool:
        if resume_from in ("", origin.get("path")):
            return True
        return any(_digest(info) == origin.get("checksums") for info in checkpoint.manifests(resume_from).values())

    def check_resume(self, info: Info) -> None:
        for key, change in self.differences(info).items():
            advice = f"Undo that, as --config {self.path}/config.toml does for settings, or choose a new train.out_dir"
            if key.startswith("privacy"):
                change += ", and this run's privacy budget is spent on its first plan"
            elif key in (*DATA_KEYS, "the training data", "the tokenizer"):
                advice += f", and go on there with --train.resume_from {self.checkpoint}"
            raise UserError(f"cannot resume {self.path}: {change}. {advice}")

    def _check_finished(self, info: Info) -> None:
        """The result must be the one that these settings would have given."""
        planned = info["steps"] or self.step
        if planned != self.config.train.steps:
            raise UserError(
                f"{self.path} has taken {self.step} of its {planned} steps, so it cannot end at "
                f"{self.config.train.steps}. To decay early, branch: give a new train.out_dir, more steps, and "
                f"--train.resume_from {self.checkpoint}"
            )
        for key, change in self._changed_settings().items():
            if key.startswith(RESULT_KEYS):
                raise UserError(f"{self.path} has finished, and {change}. Give each run its own train.out_dir")

    def _branch(self, source: Path) -> None:
        refusal = f"cannot branch from {source}"
        found = checkpoint.find_newest(source, on_all_ranks=True)
        if not found:
            raise UserError(f"{refusal}: it is no run and no checkpoint. For a model's weights alone, use model.init")
        self.checkpoint, info = found
        self.stored = Stored(info, is_branch=True)
        self.step = info["step"]
        self.facts["origin"] = {"path": self.config.train.resume_from, "checksums": _digest(info)}
        check_agreement({"train.resume_from": _digest(checkpoint.read_manifest(self.checkpoint))})
        if info["settings"]["privacy.noise_multiplier"]:
            raise UserError(f"{refusal}: it is private, and its budget would be spent twice. Resume that run itself")
        here = self.path.resolve()
        there = self.checkpoint.resolve()
        if here in there.parents or there in here.parents:
            raise UserError(f"{refusal}: choose a train.out_dir that lies apart from it")
        if self.step >= self.config.train.steps:
            raise UserError(f"{refusal}: this run ends at step {self.config.train.steps}; lengthen it")

        for key, change in self.differences(info).items():
            if key in (*DATA_KEYS, "the training data"):
                say(f"note: {change}; step {self.step + 1} takes the rows that it would in a run that began so")
            elif not self._may_change_in_a_branch(key, self.checkpoint):
                advice = "Give its config.toml as --config, or take its weights by model.init"
                raise UserError(f"{refusal}: {change}. {advice}")

    def _may_change_in_a_branch(self, key: str, source: Path) -> bool:
        if key == "the tokenizer":
            return load_tokenizer(source).pieces == self.plan.tokenizer.pieces
        if key == "model.max_seq_len":
            return self.plan.model_config.arch == "llama"  # MEGABYTE has a weight for each position
        if key in ("model.rope_theta", "model.rope_scaling"):
            return not self.config.has_lora
        # A checkpoint replaces the starting weights, unless LoRA freezes them or a method uses them, as DPO does.
        if key in ("the model to start from", "the weights to start from"):
            return is_plain(self.plan.method) and not self.config.has_lora
        if key == "the adapter to start from":
            return is_plain(self.plan.method)
        return key == "train.output_init"

    def differences(self, info: Info) -> dict[str, str]:
        """Each part of the identity that differs from the checkpoint's, and how, in words."""
        # A field that has been added to the model's config since then had its default.
        fields = dataclasses.fields(self.plan.model_config)
        stored = {f"model.{field.name}": field.default for field in fields if field.default is not dataclasses.MISSING}
        stored |= info["identity"]
        changes = {}
        for key, value in json.loads(json.dumps(self.identity)).items():  # as JSON would store it
            old = stored.get(key, value)
            if isinstance(old, dict) and isinstance(value, dict):
                value = {name: value.get(name) for name in old}
            is_setting = " " not in key  # the others are hashes
            if old != value and is_setting:
                changes[key] = f"{key} has changed from {show(old)} to {show(value)}"
            elif old != value:
                changes[key] = f"{key} has changed"
        if "the training data" in changes:
            changes["the training data"] += _naming_files(info["files"], self.facts["files"])
        return changes

    def _changed_settings(self) -> dict[str, str]:
        if not self.stored:
            return {}
        stored = Config().flat() | self.stored.info["settings"]
        changes = {}
        for key, now in self.config.flat().items():
            was = stored[key]
            is_left_to_auto = key in self.on_auto and key not in self.stored.typed
            is_unused = is_left_to_auto and AUTO in (was, now)  # then or now, it did not apply
            if was != now and not is_unused:
                changes[key] = f"{key} was {show(was)} and is now {show(now)}"
        return changes

    # Starting.

    def restore(self, model: Model, optimizer: Optimizer) -> None:
        """Load the checkpoint, if there is one, and make the folder ready for the steps that follow it."""
        if self.checkpoint:
            say(f"Resuming from {self.checkpoint}, after step {self.step}.")
            checkpoint.load(self.checkpoint, model, optimizer)
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        epochs = self.config.train.steps * self.config.train.batch_size / len(self.plan.train)
        self.saves_each_best = epochs > 2 and trainable <= CHEAP_TO_SAVE

        changed = self._changed_settings()
        for key in sorted(changed.keys() - {"train.out_dir", "train.resume_from"}):
            say(f"note: {changed[key]}")
        if not changed.keys() & {"data.val", "train.eval_rows"}:
            for info in self.infos.values():
                if info["validation"] == UNRECORDED:
                    info["validation"] = self.facts["validation"]
        on_rank_zero(self.begin)

    def begin(self) -> None:
        """On rank 0: record the settings, and move aside what the coming steps would otherwise replace."""
        self.write("config.toml", as_toml(self.config.flat() | settings_of(self.plan.method), self.on_auto))
        code_copy.keep(self.path, self.step if self.infos else 0, self.sources)
        whole_step = self.stored.info["step"] if self.stored and self.checkpoint else 0
        for folder in checkpoint.find_all(self.path):
            if checkpoint.step_of(folder) > whole_step:
                checkpoint.set_aside(folder, f"damaged_{folder.name}")
                self.infos.pop(checkpoint.step_of(folder), None)
        if self.result.exists():
            checkpoint.set_aside(self.result, f"{self.result.name}_after_step_{self.step}")
        self._rewind_log()

    def write(self, name: str, text: str) -> None:
        with writing(self.path / name):
            (self.path / "config.partial").write_text(text, encoding="utf-8")
            (self.path / "config.partial").replace(self.path / name)

    def _rewind_log(self) -> None:
        """A branch's curves begin at step 1, as those of an unbroken run do."""
        source = self.path
        record = None
        if self.stored and self.checkpoint:
            if self.stored.is_branch:
                source = self.checkpoint.resolve().parent.parent
            if self.stored.info["step"] == self.step:
                record = self.stored.info["row"]
        metrics.rewind(source / "metrics.jsonl", self.path / "metrics.jsonl", self.step, record)

    def open_log(self) -> Log:
        return self.log_class(self.path if is_rank_zero() else None, self.config, self.step)

    # Saving.

    def needs_save(self, step: int, shows_weights: bool) -> bool:
        """Besides the periodic saves. `shows_weights` says that this step is validated or sampled."""
        return self._starts_decay(step)

    def _starts_decay(self, step: int) -> bool:
        """The last step at the peak learning rate, from which a longer run can branch."""
        schedule = self.config.schedule
        return schedule.name == "wsd" and step == stable_until(self.config.train.steps, schedule.warmup, schedule.decay)

    def is_new_best(self, record: Record) -> bool:
        """A small run that repeats its data saves each new best. Any other chooses among its periodic checkpoints."""
        if not self.saves_each_best or "val_loss" not in record:
            return False

        def is_best() -> bool:
            best = self._best()
            return best is None or record["val_loss"] < best["val_loss"]

        return on_rank_zero(is_best)  # only that rank knows which checkpoints have been deleted

    def _best(self) -> Info | None:
        """Only losses on the same validation rows compare."""
        infos = [info for info in self.infos.values() if info["validation"] == self.facts["validation"]]
        scored = [info for info in infos if info["val_loss"] is not None]
        return min(scored, key=lambda info: (info["val_loss"], info["step"]), default=None)

    def save(
        self, step: int, model: Model, optimizer: Optimizer, record: Record, probe: Callable[[], float] | None
    ) -> None:
        """`record` is what the step logs. `probe` gives these weights' probe loss, and raises if that is not finite."""
        probe_loss = probe() if probe else None
        if probe_loss and probe_loss > 0.999 * math.log(self.plan.model_config.vocab_size):
            probe_loss = None  # the model only guesses, which is no state to go back to
        self.path = on_rank_zero(self._moved_to) or self.path
        self.checkpoint = self.path / "checkpoints" / f"step_{step}"
        self.infos[step] = self.facts | {
            "step": step,
            "row": record,
            "health": probe_loss,
            "starts_decay": self._starts_decay(step),
            **{key: record.get(key) for key in ("val_loss", "tokens", "seconds")},
        }
        checkpoint.save(self.checkpoint, checkpoint.training_state(model, optimizer), self.infos[step], self.files)
        self.step = step
        on_rank_zero(lambda: checkpoint.prune(self.path / "checkpoints", self.infos))

    def _moved_to(self) -> Path | None:
        """Linux tells where an open file is now, so there a run follows its folder if that is renamed."""
        now = Path(os.path.realpath(f"/proc/self/fd/{self.lock_file.fileno()}"))
        has_moved = now.name == ".lock" and now.parent != self.path.resolve()
        return now.parent if has_moved else None

    def advice_after_divergence(self) -> str:
        again = f"The same command goes on after step {self.step}. " if self.infos else ""
        step = checkpoint.last_healthy(self.infos)
        healthy = self.path / f"checkpoints/step_{step}" if step else self.config.train.resume_from
        if not healthy:
            return f"{again}There is no healthy checkpoint: start again in another train.out_dir, with a lower optim.lr"
        settings = self.infos[step]["settings"] if step else self.facts["settings"]
        words = ["--config", f"{self.path}/config.toml", "--train.resume_from", str(healthy)]
        words += ["--train.out_dir", f"{self.path.resolve()}-back-from-{self.step}"]
        words += [f"--{key}={settings[key] / 2:g}" for key in ("optim.lr", "schedule.final_lr")]
        going_back = f"{command_for(self.plan.method)} {shlex.join(words)}"
        return f"{again}To go back to a healthy checkpoint, with a lower learning rate:\n  {going_back}"

    # The result.

    def export(self) -> Path:
        return on_rank_zero(self._export)

    def _export(self) -> Path:
        for leftover in self.path.glob(".*.partial-*"):
            shutil.rmtree(leftover)
        if not self.result.exists():
            source = self._checkpoint_to_export()
            verify = source != self.checkpoint  # this process has written or checked the last one
            if self.config.has_lora:
                export_adapter(open_adapter(source, verify=verify), self.files, self.result)
            else:
                export(open_weights(source, verify=verify), self.result)
        flags = ["--prompt", "The"] if isinstance(self.plan.sample_prompt, str) else ["--chat"]
        say(f"The model is in {self.result}. Try it:\n  {command('generate')} {shlex.join([str(self.path), *flags])}")
        return self.result

    def _checkpoint_to_export(self) -> Path:
        """The last, unless the validation loss has clearly turned."""
        assert self.checkpoint
        best = self._best()
        last_loss = self.infos[self.step]["val_loss"] if self.step in self.infos else None
        if best is None or last_loss is None or not recipe.has_overfit(best["val_loss"], last_loss):
            return self.checkpoint
        say(
            f"The run has overfit: its validation loss was {best['val_loss']:.4f} at step {best['step']}, and "
            f"{last_loss:.4f} at the end. So the result is the best checkpoint, of step {best['step']}. "
            f"The last weights are in {self.checkpoint}."
        )
        return self.path / "checkpoints" / f"step_{best['step']}"


def _naming_files(before: dict[str, str], now: dict[str, str]) -> str:
    """Such as " in a.txt, b.txt", from the checksums of the files."""
    names = [name for name in before | now if before.get(name) != now.get(name)]
    if not before or not names:
        return ""
    return f" in {', '.join(names[:3])} and more" if len(names) > 3 else f" in {', '.join(names)}"


def _digest(info: Info) -> int:
    """Tells one checkpoint from another, wherever it lies."""
    return zlib.crc32(json.dumps(info["checksums"]).encode())
