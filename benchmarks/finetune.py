"""LoRA beside PEFT, and private LoRA beside Opacus: python benchmarks/finetune.py gsm8k_train.jsonl

Every contender takes the same batches, on SmolLM2-135M-Instruct with rank 8 on all seven projections. The private
race has smaller batches, so that its three contenders fit in memory together.
"""

import sys
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F

from harness import DEVICE, Work, our_run, race, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "model.init": MODEL, "data.prompt_field": "question", "data.response_field": "answer", "data.seq_len": 512,
    "data.val_fraction": 0, "lora.rank": 8, "optim.lr": 1e-4,
}  # fmt: skip


def rows_of_step(step: int, size: int) -> list[int]:
    return list(range(size * step, size * (step + 1)))


def ours(path: str, size: int, settings: dict[str, Any]) -> Work:
    import train

    run, steps = our_run(SETTINGS | {"data.train": path, "train.batch_size": size} | settings), count(1)
    take_step = train.choose_step(run)

    def work() -> int:
        rows = rows_of_step(step := next(steps), size)
        take_step(train.Batch(step, [list(rows)], *run.train_data.count(rows)))
        return len(rows)

    return work


def theirs(path: str, size: int, private: bool) -> Work:
    import opacus
    import peft
    import transformers

    from config import PROJECTIONS
    from convert_weights import open_weights
    from examples import load_examples

    data, steps = load_examples([path], open_weights(MODEL).tokenizer, 512, ("question", "answer")), count(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(PROJECTIONS))
    model = peft.get_peft_model(base, adapters).to(DEVICE).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    if private:
        model = opacus.GradSampleModule(model)
        optimizer = opacus.optimizers.DPOptimizer(
            optimizer, noise_multiplier=1, max_grad_norm=1, expected_batch_size=size
        )

    def work() -> int:
        rows = rows_of_step(next(steps), size)
        inputs, targets = (torch.from_numpy(array).to(DEVICE) for array in data.batch(rows))
        # Padding is on the right, so causal attention needs no mask, and keeps its fastest kernel.
        F.cross_entropy(model(input_ids=inputs).logits.flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return len(inputs)

    return work


def main(path: str) -> None:
    plain = {"transformers with PEFT": partial(theirs, path, 8, False), "flatllama": partial(ours, path, 8, {})}
    private = {
        "PEFT with Opacus": partial(theirs, path, 4, True),
        "flatllama, private": partial(ours, path, 4, {"privacy.noise_multiplier": 1}),
        "flatllama, unpacked and not private": partial(ours, path, 4, {"data.pack": False}),
    }
    for contenders in (plain, private):
        results = race(contenders, rounds=3, seconds=0)
        rows = (
            [name, f"{r.rate:.3f}", f"{r.memory_mb:,.0f}", *(f"{r.times(other):.2f}" for other in results.values())]
            for name, r in results.items()
        )
        table(["", "examples/s", "peak MB", *(f"against {name}" for name in results)], *rows)


if __name__ == "__main__":
    main(sys.argv[1])
