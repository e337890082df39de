"""A fault drill: kills and signals at random moments, a full disk and damaged checkpoints, in whatever order."""

import os
import random
import signal
import time

import pytest

from support.running import checkpoint

from helpers import (
    FROM_INIT,
    assert_same_weights,
    column,
    flags,
    fork,
    random_llama,
    rows_of,
    run,
    save_model,
    write_examples,
)

STEPS = 8
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
KINDS = ["plain", "lora", "int8", "megabyte", "mixed data", "branch", "private"]
IN_CI = [("plain", 1), ("branch", 2)]


def job(kind, folder, text_file):
    """The data and the settings."""
    examples = write_examples(folder / "rows.jsonl")
    every_step = {"train.steps": STEPS, "train.checkpoint_every": 1, "train.keep_checkpoints": 3}
    if kind == "branch":
        run(folder / "trunk", text_file, stop_after=1)
    return (
        every_step
        | {
            "plain": {},
            "lora": FROM_INIT
            | {"model.init": save_model(random_llama(), folder / "base"), "lora.rank": 2, "lora.dropout": 0.1},
            "int8": {"quant.mode": "int8_weights", "optim.name": "adamw8bit", "model.dim": 96, "model.n_layers": 1},
            "megabyte": {"model.arch": "megabyte", "model.dim": 8, "model.local_dim": 16, "model.local_layers": 1},
            "mixed data": {"data.train": f'["{text_file}", "{examples}"]', "data.weights": "1,2", "data.seq_len": 64},
            "branch": {"train.resume_from": folder / "trunk", "optim.lr": 1e-3},
            "private": {"data.train": examples, "privacy.epsilon": 8, "data.seq_len": 64},
        }[kind]
    )


def start(folder, data, settings, ranks, is_disk_full=False):
    log = folder.with_suffix(".log")
    log.write_text("")
    arguments = flags(folder, data, settings | {"data.cache_dir": f"{folder}.cache"})
    return fork("train.py", arguments, [os.devnull, log, log], ranks, largest_file=20_000 * is_disk_full)


def end(processes, seconds, rng, number=None):
    """Wait that long, then signal one rank, or else kill all in any order. Returns the first rank's exit status."""
    processes[0].join(seconds)
    victim = rng.choice(processes)
    if number and victim.is_alive():
        os.kill(victim.pid, number)
        victim.join(300)
        processes[0].join(300 if victim.exitcode == 128 + number and len(processes) == 1 else 5)
    for process in rng.sample(processes, len(processes)):
        process.kill()
        process.join()
        time.sleep(rng.uniform(0, 0.03))  # in which the others go on alone
    return processes[0].exitcode


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        pytest.param(kind, ranks, marks=[] if (kind, ranks) in IN_CI else pytest.mark.exhaustive)
        for kind in KINDS
        for ranks in (1, 2, 3)
    ],
)
def test_no_fault_loses_a_run(tmp_path, text_file, exhaustive, kind, ranks):
    rng = random.Random(f"{kind} {ranks}")
    settings = job(kind, tmp_path, text_file)
    processes = start(tmp_path / "unbroken", text_file, settings, ranks)
    started = time.perf_counter()
    assert end(processes, 300, rng) == 0, (tmp_path / "unbroken.log").read_text()
    duration = time.perf_counter() - started
    faults = {1: 21, 2: 13, 3: 9}[ranks] if exhaustive else 4  # 301 in all
    for number in range(1000):
        folder = tmp_path / f"run{number}"
        log = folder.with_suffix(".log")
        saved = 0
        may_damage = number == 0
        while True:
            found = checkpoint.find_all(folder)
            newest = int(found[-1].name[5:]) if found else 0
            assert newest >= saved, "a kill took a checkpoint away"
            saved = newest
            if len(found) > 1 and saved < STEPS and may_damage:
                victim = rng.choice(sorted(found[-1].iterdir()))
                victim.write_bytes(victim.read_bytes()[:-1])
                assert end(start(folder, text_file, settings, ranks, is_disk_full=True), 300, rng) == 2
                assert f"{found[-1].name} is damaged: {victim.name}" in log.read_text()
                assert "could not save" in log.read_text()
                may_damage = False
                saved -= 1
                continue
            seconds = rng.uniform(0, 0.8 * duration) if faults else 300
            status = end(start(folder, text_file, settings, ranks), seconds, rng, rng.choice([None] * 4 + SIGNALS))
            said = log.read_text()
            # A rank may see its partner die first, and then has a traceback. No run may be refused, though.
            assert "damaged" not in said and not any(line.startswith("error: ") for line in said.splitlines()), said
            if status == 0:
                break
            never_began = not said or said.endswith("KeyboardInterrupt\n")  # Ctrl-C in the imports of a forked process
            assert faults and (status < 0 or status - 128 in SIGNALS or ranks > 1 or never_began), said
            if "Stopped and saved after step" in said:
                assert checkpoint.find_all(folder)[-1].name == f"step_{rows_of(folder)[-1]['step']}"
            faults -= 1
        assert column(rows_of(folder), "step") == list(range(kind != "lora", STEPS + 1))
        if kind == "private":
            assert (folder / "model").exists()
            assert column(rows_of(folder), "epsilon") == column(rows_of(tmp_path / "unbroken"), "epsilon")
        else:
            assert (folder / ("adapter" if kind == "lora" else "model")).exists()
            assert_same_weights(folder, tmp_path / "unbroken")
        if not faults:
            break
