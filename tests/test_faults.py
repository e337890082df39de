"""A fault drill: kills at random moments, a full disk and damaged checkpoints, in whatever order they come."""

import os
import random
import time

import pytest

import checkpoint

from helpers import assert_same_weights, column, flags, fork, rows_of, write_examples

STEPS = 8


def start(folder, data, settings, ranks, is_disk_full=False):
    arguments, log = flags(folder, data, settings | {"data.cache_dir": f"{folder}.cache"}), folder.with_suffix(".log")
    log.write_text("")
    return fork("train.py", arguments, [os.devnull, log, log], ranks, largest_file=100_000 * is_disk_full)


def end(processes, seconds, rng):
    """Wait that long for the first rank, then kill all in any order. Returns the first rank's exit status."""
    processes[0].join(seconds)
    for process in rng.sample(processes, len(processes)):
        process.kill()
        process.join()
        time.sleep(rng.uniform(0, 0.03))  # in which the others go on alone
    return processes[0].exitcode


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("is_private", "kills"), [(False, 40), pytest.param(True, 10, marks=pytest.mark.exhaustive)])
def test_no_fault_loses_a_run(tmp_path, text_file, exhaustive, ranks, is_private, kills):
    rng, data = random.Random(0), write_examples(tmp_path / "rows.jsonl") if is_private else text_file
    settings = {"train.steps": STEPS, "train.checkpoint_every": 1, "train.keep_checkpoints": 3}
    settings |= {"privacy.epsilon": 8, "data.seq_len": 64} if is_private else {}
    processes, started = start(tmp_path / "unbroken", data, settings, ranks), time.perf_counter()
    assert end(processes, 300, rng) == 0, (tmp_path / "unbroken.log").read_text()
    duration, kills, number = time.perf_counter() - started, kills if exhaustive else kills // 10, 0
    while kills:
        folder, number, saved = tmp_path / f"run{number}", number + 1, 0
        log, other_faults = folder.with_suffix(".log"), ["damage", "full disk"]
        while True:
            found = checkpoint.find_all(folder)
            newest = int(found[-1].name[5:]) if found else 0
            assert newest >= saved, "a kill took a checkpoint away"
            saved = newest
            if len(found) > 1 and saved < STEPS and other_faults:
                victim = rng.choice(sorted(found[-1].iterdir()))
                victim.write_bytes(victim.read_bytes()[:-1])
                assert end(start(folder, data, settings, ranks, is_disk_full=True), 300, rng) == 2
                assert f"{found[-1].name} is damaged: {victim.name}" in log.read_text()
                assert "could not save" in log.read_text()
                other_faults, saved = [], saved - 1
                continue
            status = end(start(folder, data, settings, ranks), rng.uniform(0, 0.8 * duration) if kills else 300, rng)
            assert "damaged" not in log.read_text() and "error: " not in log.read_text()[:7], log.read_text()
            if status == 0:
                break
            assert kills and (status == -9 or ranks > 1), log.read_text()  # a rank may see its partner die first
            kills -= 1
        assert column(rows_of(folder), "step") == list(range(1, STEPS + 1))
        if is_private:
            assert (folder / "model").exists()
            assert column(rows_of(folder), "epsilon") == column(rows_of(tmp_path / "unbroken"), "epsilon")
        else:
            assert_same_weights(folder / "model", tmp_path / "unbroken/model")
