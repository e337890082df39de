"""What to change when a job does not fit. A setting is named only if it is allowed, and the estimate says it helps."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from config import AUTO, LENGTHS, Config, Settings, show
from data import Data, has_examples
from model import Model, ModelConfig
from support.running import checkpoint, hardware, memory
from support.running.coordination import World
from support.running.memory import GB, MB, Memory, OptimizerState
from support.running.messages import UserError
from support.running.plan import Plan
from support.running.resolve import from_other_keys

SHORTEST = 256  # tokens: no shorter sequence is suggested
MOST_GPUS = 1024
NOTHING_FITS = "No combination of settings makes it fit"
WORTHWHILE = 0.02  # the least share of a run's tensors that a setting must save, to be named alone

ModelOnMeta = Callable[[Config, ModelConfig, torch.device], Model]  # that of train.py


class Saver(NamedTuple):
    """One way to need less memory."""

    settings: Settings
    price: str
    is_exact: bool = False  # whether the run learns the same with it


@dataclass
class Job:
    """A run, of which we can ask what it would need with other settings."""

    config: Config
    sizes: ModelConfig
    data: Data | None
    device: torch.device
    ranks: int
    is_compiled: bool
    model_on_meta: ModelOnMeta
    has_begun: bool = False  # then only an exact saver lets it resume
    _models: dict[tuple[str, str], Model] = field(default_factory=dict)  # these two take a while to make
    _states: dict[tuple[Model, str, bool], OptimizerState] = field(default_factory=dict)

    def model(self, config: Config) -> Model:
        key = config.train.dtype, config.quant.mode
        if key not in self._models:
            self._models[key] = self.model_on_meta(config, self.sizes, self.device)
        return self._models[key]

    def memory(self, config: Config) -> Memory:
        model = self.model(config)
        key = model, config.optim.name, config.optim.in_backward
        if key not in self._states:
            self._states[key] = memory.optimizer_state(config, model)
        return memory.estimate(config, model, self._states[key], self.device, self.ranks, self.is_compiled)

    def peak(self, savers: list[Saver]) -> float:
        """With these savers, of which a later one overrides an earlier. It is infinite if the run would be refused."""
        config = self.config.replace(dict.fromkeys(LENGTHS, AUTO))  # which have become train.steps
        for saver in savers:
            config = config.replace(saver.settings)
        try:
            return self.memory(from_other_keys(config, {}, self.ranks)).peak
        except UserError:
            return math.inf


def all_savers(job: Job) -> list[Saver]:
    """From the most harmless to the least. Those of one kind go from mild to strong."""
    config = job.config
    rows = config.rows_at_once(job.ranks)
    savers = []
    for size in _halves(rows, least=1):
        savers.append(Saver({"train.micro_batch_size": size}, "the batch stays the same", is_exact=True))
    savers.append(Saver({"train.activation_checkpointing": True}, "a step takes about a third longer", is_exact=True))
    savers.append(Saver({"train.shard_size": 0}, "all ranks share one replica, with more traffic", is_exact=True))
    if job.has_begun:
        return savers

    if config.has_lora and config.quant.mode == "none":
        savers.append(Saver({"quant.mode": "int8_weights"}, "the frozen weights are rounded to int8"))
    savers.append(Saver({"optim.name": "adamw8bit"}, "the optimizer is AdamW, with 8-bit state"))
    savers.append(Saver({"train.dtype": "bf16"}, "the weights are bf16, with stochastic rounding"))
    for size in (rows, *_halves(rows, least=1)):
        batch_size = min(size * job.ranks, config.train.batch_size)
        one_pass = {"train.micro_batch_size": 0, "train.batch_size": batch_size}
        settings = {"optim.in_backward": True, "optim.clip": 0} | one_pass
        savers.append(Saver(settings, f"the batch is {batch_size:,}, with no accumulation and no clipping"))
    if job.device.type == "cuda":
        paged = {"optim.name": "bitsandbytes.optim.PagedAdamW8bit"}
        savers.append(Saver(paged, "AdamW's 8-bit state lies in host memory, and crosses PCIe in each step"))
    for length in _halves(config.data.seq_len, least=SHORTEST):
        savers.append(Saver({"data.seq_len": length}, _what_is_cut(job, length)))
    return savers


def _halves(number: int, least: int) -> Iterator[int]:
    """The powers of two below `number`, from the largest down to `least`."""
    power = 2 ** (number - 1).bit_length() // 2
    while power >= least:
        yield power
        power //= 2


def _what_is_cut(job: Job, length: int) -> str:
    data = job.data
    if data is None or job.config.privacy.is_on:  # the lengths of private examples are not to be shown
        return "a step has fewer tokens, and any longer example is cut"
    if not has_examples(data):
        return "the context is shorter, and a step has fewer tokens"
    rows = range(0, len(data), max(1, len(data) // 10_000))  # of a large file, a sample
    longer = sum(data.count([row])[0] > length for row in rows)
    return f"{longer:,} of {len(rows):,} examples are cut" if longer else "next to no example is cut"


def find_combination(job: Job, savers: list[Saver], room: float) -> list[Saver] | None:
    """Add savers in their order until the job fits. Then drop each that it can do without, the least harmless first."""
    chosen: list[Saver] = []
    peak = job.peak(chosen)
    for saver in savers:
        if peak <= room:
            break
        new_peak = job.peak([*chosen, saver])
        if math.isfinite(new_peak) and new_peak <= peak:  # one that saves nothing yet may do so beside a later one
            chosen.append(saver)
            peak = new_peak
    if peak > room:
        return None
    for saver in chosen[::-1]:
        if job.peak(_without(chosen, saver)) <= room:
            chosen = _without(chosen, saver)
    return chosen


def _without(savers: list[Saver], left_out: Saver) -> list[Saver]:
    return [saver for saver in savers if saver is not left_out]


def how_to_fit(job: Job, room: float) -> str:
    """For a job whose estimate is above `room`, the bytes that each rank has."""
    chosen = find_combination(job, all_savers(job), room)
    if chosen is not None:
        return f"It would fit {_describe(job, chosen)}"
    if job.device.type != "cuda":
        return f"{NOTHING_FITS}. It needs a smaller model, or a larger machine."

    # First look for a number of GPUs on which the run would learn just the same.
    counts = [2**power for power in range(job.ranks.bit_length(), MOST_GPUS.bit_length())]
    for only_exact in (True, False):
        for ranks in counts:
            larger = replace(job, ranks=ranks)
            savers = [saver for saver in all_savers(larger) if saver.is_exact or not only_exact]
            chosen = find_combination(larger, savers, room)
            if chosen is not None:
                return f"{NOTHING_FITS}. On {ranks} GPUs it would fit {_describe(larger, chosen)}"
    return f"{NOTHING_FITS}, on any number of such GPUs. It needs larger ones."


def _describe(job: Job, chosen: list[Saver]) -> str:
    peak = job.peak(chosen)
    if not chosen:
        return f"in {peak / GB:,.1f} GB, as it is."
    lines = [f"in {peak / GB:,.1f} GB with:"]
    for saver in chosen:
        lines.append(_line(job, saver, saving=job.peak(_without(chosen, saver)) - peak))
    return "\n".join(lines)


def _line(job: Job, saver: Saver, saving: float) -> str:
    now = job.config.flat()
    changed = {key: value for key, value in saver.settings.items() if value != now[key]}
    flags = " ".join(f"--{key} {value if isinstance(value, str) else show(value)}" for key, value in changed.items())
    if saving == math.inf:
        return f"  {flags}  (without which the run is refused; {saver.price})"
    return f"  {flags}  (saves {saving / MB:,.0f} MB; {saver.price})"


# When memory does run out.


@contextmanager
def advice_when_out(config: Config, plan: Plan, world: World, model_on_meta: ModelOnMeta) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = str(error)
        if isinstance(error, RuntimeError) and "out of memory" not in text and "allocate memory" not in text:
            raise
        lines = ["out of memory: " + text.partition("\n")[0][:200], "--train.dry_run true shows where it goes."]
        is_compiled = config.train.compile and not hardware.compiler_lacks(world.device)
        has_begun = bool(config.train.resume_from or checkpoint.find_all(config.folder))
        job = Job(
            config, plan.model_config, plan.train, world.device, world.size, is_compiled, model_on_meta, has_begun
        )
        with suppress(RuntimeError, MemoryError):  # even the estimate needs a little
            room = hardware.total_memory(world.device)
            lines.append(how_to_fit(job, room) if job.peak([]) > room else _what_helps(job))
        raise MemoryError("\n".join(lines)) from None


def _what_helps(job: Job) -> str:
    """The estimate says that it fits, so it cannot tell how much must go. Name the mildest saver of each kind."""
    now = job.memory(job.config)
    lines: dict[tuple[str, ...], str] = {}
    for saver in all_savers(job):
        has_fewer_rows = job.config.replace(saver.settings).rows_at_once(job.ranks) < job.config.rows_at_once(job.ranks)
        if has_fewer_rows and not saver.is_exact and not job.config.optim.in_backward:
            continue  # a smaller micro-batch does the same, and keeps the batch
        saving = now.peak - job.peak([saver])
        if saving > WORTHWHILE * (now.peak - now.runtime):
            lines.setdefault(tuple(saver.settings), _line(job, saver, saving))
    advice = f"It should need {now.peak / GB:,.1f} GB, so see whether another program holds memory."
    if not lines:
        return advice
    return "\n".join([f"{advice} Or try one of these:", *lines.values()])
