"""A DPO step with LoRA beside TRL's: python benchmarks/dpo_speed.py gsm8k_train.jsonl

SmolLM2-135M-Instruct, with rank 8 on all seven projections, takes the same batches of 2 pairs on both sides. A
question's own solution is chosen, and the next question's is rejected. Each step includes its pass of the reference.
Both are eager. TRL runs with and without its default of activation checkpointing.
"""

import json
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import torch

from harness import DEVICE, ROOT, Work, our_run, race, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZE = 2
PAIRS = 64


def write_pairs(source: str, path: Path) -> None:
    rows = [json.loads(line) for line in Path(source).read_text(encoding="utf-8").splitlines()[: PAIRS + 1]]
    with path.open("w") as file:
        for row, other in zip(rows, rows[1:], strict=False):
            pair = {
                "prompt": [{"role": "user", "content": row["question"]}],
                "chosen": [{"role": "assistant", "content": row["answer"]}],
                "rejected": [{"role": "assistant", "content": other["answer"]}],
            }
            print(json.dumps(pair), file=file)


def ours(path: Path) -> Work:
    sys.path.insert(0, str(ROOT / "examples"))
    from dpo import DPO, score_pairs

    method = DPO()
    settings = {"model.init": MODEL, "lora.rank": 8, "data.train": path, "data.val_fraction": 0, "data.shuffle": False}
    run = our_run(settings | {"train.batch_size": SIZE, "train.compile": False}, method=method)
    steps = count(1)

    def work() -> int:
        step = next(steps)
        rows = [row % PAIRS for row in range(SIZE * (step - 1), SIZE * step)]
        method.reference = score_pairs(run, run.plan.train, rows)  # a run does this before its first step
        method.step(run, step)
        return SIZE

    return work


def theirs(path: Path, checkpointing: bool) -> Work:
    import datasets
    import peft
    import transformers
    import trl

    from config import PROJECTIONS
    from support.running import hardware

    dtype = hardware.compute_dtype(torch.bfloat16, DEVICE)  # as ours keeps its frozen weights
    options = {"bf16": dtype == torch.bfloat16, "activation_checkpointing": checkpointing, "report_to": []}
    trainer = trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
        args=trl.DPOConfig(str(path.parent / "trl"), use_cpu=DEVICE.type == "cpu", **options),
        train_dataset=datasets.Dataset.from_list([json.loads(line) for line in path.read_text().splitlines()]),
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(PROJECTIONS)),
    )
    model = trainer.model.train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = trainer.create_optimizer()
    steps = count(0)

    def work() -> int:
        first = SIZE * next(steps) % PAIRS
        batch = trainer.data_collator([trainer.train_dataset[first + i] for i in range(SIZE)])
        with trainer.accelerator.autocast():
            loss = trainer.compute_loss(model, {key: value.to(DEVICE) for key, value in batch.items()})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return SIZE

    return work


def main(source: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pairs.jsonl")
        write_pairs(source, path)
        contenders = {
            "TRL": partial(theirs, path, False),
            "TRL, with its checkpointing": partial(theirs, path, True),
            "flatllama": partial(ours, path),
        }
        results = race(dict(contenders), rounds=3, seconds=0)
    rows = [[name, f"{r.rate:.3f}", r.against(results["TRL"]), f"{r.memory_mb:,.0f}"] for name, r in results.items()]
    table(["", "pairs/s", "ratio", "peak MB"], *rows)


if __name__ == "__main__":
    main(sys.argv[1])
