"""A run's folder: one owner at a time, a safe point to go on from, and a finished model that is never lost."""

import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn
from torch.optim import Optimizer

from support.formats.export import adapter_files, export, export_adapter, model_files
from support.formats.model_folders import check_same_code, open_adapter, open_weights
from support.reading import datasets as sources
from support.running import checkpoint, summary
from support.running.assemble import Run, initialize
from support.running.config_keys import HEADER, Config, show
from support.running.coordination import check_agreement, check_shared, on_first_rank, watching_for_stalls
from support.running.hardware import World
from support.running.identity import check_branch, check_resume, identity_of, recall
from support.running.inputs import Inputs
from support.running.messages import command, say
from support.running.metrics import Metrics, length_up_to

LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")


@contextmanager
def held(config: Config, world: World) -> Iterator[None]:
    """On every rank: the first claims the folder, all recall what the run has settled, and stalls are reported."""
    with ExitStack() as stack:
        on_first_rank(lambda: stack.enter_context(claim(config)))
        check_shared(config.folder)
        recall(config)
        with watching_for_stalls(config.folder, 60 * config.train.stall_minutes, lambda: world.meetings):
            yield


@contextmanager
def claim(config: Config) -> Iterator[None]:
    """Hold the folder until the process ends, however it ends."""
    folder = config.folder
    settings = folder / "config.toml"
    is_new = not folder.exists()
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
    """`newest` is the checkpoint to go on from, if any: the folder's own, or else train.resume_from."""

    def __init__(self, config: Config, inputs: Inputs, dtype: torch.dtype) -> None:
        self.config = config
        self.inputs = inputs
        self.dtype = dtype
        self.path = config.folder
        self.result = self.path / ("adapter" if config.has_lora else "model")
        self.is_chat = isinstance(inputs.prompt, list)
        self.files = _files_of_a_model(config, inputs, dtype)
        self.identity = identity_of(config, inputs, dtype)
        self.has_trained = False
        self.warnings: list[str] = []
        self.newest: Path | None = None
        self.info: dict[str, Any] = {"step": 0}
        self.origin: dict[str, Any] | None = None  # the checkpoint that this run branched from
        found = checkpoint.find_newest(self.path, on_all_ranks=True)
        if found:
            self.newest, self.info = found
            self.origin = self.info.get("origin")
            check_resume(config, inputs, self.identity, self.newest, self.info)
        elif self.result.exists():
            raise FileExistsError(f"{self.path} holds a finished run; choose another train.out_dir")
        elif config.train.resume_from:
            self.newest, self.info = _find_branch_point(config.train.resume_from)
            self.origin = {"path": config.train.resume_from, "checksums": checkpoint.digest(self.info)}
            check_agreement({"train.resume_from": checkpoint.digest(checkpoint.read_manifest(self.newest))})
            check_branch(config, inputs, self.identity, self.newest, self.info)
        if self.newest:
            check_same_code(self.newest)
        self.step: int = self.info["step"]
        self.is_branching = self.newest is not None and not found

    @contextmanager
    def training(self, run: Run) -> Iterator[Metrics]:
        """Say what will happen, give the model and the optimizer their state, and open the log."""
        say(summary.summarize(run))
        for note in summary.notes(run, self.inputs):
            say(f"note: {note}")
        self.warnings = [*summary.warnings(run), *self._rate_jump()]
        if self.warnings:
            say(summary.banner(self.warnings))
        if not self.newest or self.config.has_lora:  # an adapter's checkpoint does not hold the frozen weights
            initialize(run, self.inputs)
        if self.newest:
            action = f"Branching from {self.newest}" if self.is_branching else f"Resuming {self.path}"
            say(f"{action} after step {self.step}.")
            checkpoint.load(self.newest, run.model, run.optimizer)
        on_first_rank(self.begin)
        settings = self.config.train
        logged = None if run.world.rank else self.path
        with Metrics(
            logged, self.step, run.steps, settings.tensorboard, settings.wandb_project, self.config.flat()
        ) as metrics:
            try:
                yield metrics
            except FloatingPointError as error:
                raise FloatingPointError(f"{error}, so the run stops without saving. {self._way_back()}") from None

    def begin(self) -> None:
        """Record the settings, and move aside what the coming steps would otherwise replace."""
        for key, (before, now) in self._changes().items():
            say(f"note: {key} was {show(before)} and is now {show(now)}")
        (self.path / "config.partial").write_text(self.config.to_toml(), encoding="utf-8")
        (self.path / "config.partial").replace(self.path / "config.toml")
        for folder in checkpoint.find_all(self.path):
            if int(folder.name[5:]) > self.step:
                checkpoint.set_aside(folder, f"damaged_{folder.name}")
        if self.result.exists():
            checkpoint.set_aside(self.result, f"{self.result.name}_after_step_{self.step}")
        if self.newest and self.is_branching:
            _inherit_metrics(self.newest.resolve().parent.parent, self.path, self.step)
        sources.drop_superseded(self.inputs.train, self.inputs.val)

    def save(self, step: int, model: nn.Module, optimizer: Optimizer, **info: Any) -> None:
        info = {
            "step": step,
            **info,
            "steps": self.inputs.steps,
            "identity": self.identity,
            "validation": [self.inputs.validation_identity(), self.config.train.eval_rows],
            "files": sources.file_digests(self.inputs.train),
            "origin": self.origin,
            "settings": self.config.flat(),
        }
        state = checkpoint.training_state(model, optimizer)
        checkpoint.save(self.path, state, info, self.files, self.config.train.keep_checkpoints)
        self.newest = self.path / "checkpoints" / f"step_{step}"
        self.step = step
        self.has_trained = True

    def finish(self) -> Path:
        """Turn the last checkpoint into the result, unless the run has stopped early. One rank does this."""
        assert self.newest
        if self.step < self.inputs.steps:
            return self.newest
        if not self.has_trained:
            self._say_nothing_was_trained()
        self._export(self.newest)
        if self.warnings:
            say(summary.banner(self.warnings))
        arguments = [str(self.path), *(["--chat"] if self.is_chat else ["--prompt", "The"])]
        is_large = sum(file.stat().st_size for file in self.result.iterdir()) > 4 * 2**30
        if is_large and self.dtype == torch.float32:  # which is exported as it is, to lose nothing
            arguments += ["--dtype", "bf16"]
        say(f"The model is in {self.result}. Try it:\n  {command('generate')} {shlex.join(arguments)}")
        return self.result

    def _export(self, source: Path) -> None:
        """This process has just written or checked the checkpoint, so that is not done again."""
        if self.result.exists():
            return
        for leftover in self.path.glob(".*.partial-*"):
            shutil.rmtree(leftover)
        if self.config.has_lora:
            export_adapter(open_adapter(source, verify=False), self.files, self.result)
        else:
            export(open_weights(source, verify=False), self.result)

    def _changes(self) -> dict[str, tuple[Any, Any]]:
        """Each setting that is not as in the checkpoint: what it was, and what it is."""
        stored = self.info.get("settings", {})
        changed = {key: (stored[key], now) for key, now in self.config.flat().items() if stored.get(key, now) != now}
        return {key: values for key, values in changed.items() if key not in ("train.out_dir", "train.resume_from")}

    def _say_nothing_was_trained(self) -> None:
        planned = self.info.get("steps", self.info["settings"]["train.steps"] or self.step)
        if self.result.exists() or planned <= self.step:
            say(f"This run has finished its {self.step} steps. Raise train.steps to train on.")
        else:
            branch = self._branch(
                self.newest, "--train.steps", self.step + self.step // 5 + 1, "--schedule.name", "wsd"
            )
            self.warnings.append(
                f"this run has taken {self.step} of its {planned} steps, and now ends there, without the decay of its "
                f"learning rate. To decay it early, branch: {branch} --schedule.decay {self.step // 5 + 1}"
            )
        changes = [f"{key} = {show(now)}" for key, (_, now) in self._changes().items()]
        if changes:
            self.warnings.append(
                f"nothing was trained, so these settings were not applied: {', '.join(changes)}. Give each run its "
                "own train.out_dir; train.resume_from starts one from a checkpoint"
            )

    def _rate_jump(self) -> Iterator[str]:
        """A longer plan puts a run that had begun to decay back on the high part of its schedule."""
        stored = self.info.get("settings", {})
        before = self.info.get("lr", stored.get("schedule.final_lr") if self.result.exists() else None)
        now = self.config.learning_rate(self.step + 1, self.inputs.steps)
        if before is not None and now > 1.5 * before and self._changes().keys() & LENGTH_KEYS:
            yield (
                f"with the new length, the learning rate jumps from {before:.3g} to {now:.3g}. To go on smoothly, "
                "branch with train.resume_from from a checkpoint before the decay; train.keep_every keeps such"
            )

    def _way_back(self) -> str:
        if self.config.privacy.is_on:
            return "Lower optim.lr and resume. A private run cannot go back, since that would spend its budget twice"
        infos = checkpoint.manifests(self.path)
        healthy = checkpoint.last_healthy(infos)
        if not healthy and self.origin and Path(self.origin["path"]).expanduser().exists():
            healthy = Path(self.origin["path"])
        if not healthy:
            return "There is no healthy checkpoint: start again in another train.out_dir, with a lower optim.lr"
        lr = min(self.config.optim.lr, infos.get(healthy, {}).get("settings", {}).get("optim.lr") or math.inf) / 2
        flags: list[object] = ["--optim.lr", f"{lr:g}"]
        if self.config.schedule.final_lr:
            flags += ["--schedule.final_lr", f"{self.config.schedule.final_lr * lr / self.config.optim.lr:g}"]
        return f"To go back to a healthy checkpoint, with a lower learning rate:\n  {self._branch(healthy, *flags)}"

    def _branch(self, source: Path | None, *flags: object) -> str:
        """The command that starts a new folder from a checkpoint of this run."""
        folder = self.path.resolve()
        names = (folder.with_name(f"{folder.name}-branch{number}") for number in range(1, 10**6))
        new = next(name for name in names if not name.exists())
        words = ["--config", self.path / "config.toml", "--train.resume_from", source, "--train.out_dir", new, *flags]
        return f"{command('train')} {shlex.join(map(str, words))}"


def _files_of_a_model(config: Config, inputs: Inputs, dtype: torch.dtype) -> dict[str, bytes]:
    """These make each checkpoint a model of its own."""
    if config.has_lora and inputs.initial:
        return adapter_files(config.model.init, inputs.initial, inputs.tokenizer, vars(config.lora))
    declared = inputs.initial.declared if inputs.initial else None
    return model_files(inputs.shape, inputs.tokenizer, dtype, config.quant.mode == "bitnet", declared)


def _find_branch_point(source: str) -> tuple[Path, dict[str, Any]]:
    folder = Path(source).expanduser()
    if (folder / checkpoint.MANIFEST).exists():
        return folder, checkpoint.verify(folder, on_all_ranks=True)
    found = checkpoint.find_newest(folder, on_all_ranks=True)
    if not found:
        raise FileNotFoundError(
            f"train.resume_from: {source} is not a checkpoint, such as RUN/checkpoints/step_1000. "
            "To start from a model's weights alone, use model.init"
        )
    return found


def _inherit_metrics(old_run: Path, new_run: Path, step: int) -> None:
    """A branch's curves begin at step 1, as those of an unbroken run do."""
    old = old_run / "metrics.jsonl"
    if old.exists():
        with open(shutil.copyfile(old, new_run / "metrics.jsonl"), "r+b") as copy:
            copy.truncate(length_up_to(old, step))
