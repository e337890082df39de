"""Training speed and peak memory beside transformers: python benchmarks/train_speed.py [SHAPE...]"""

import sys
from dataclasses import replace
from functools import partial

import torch

from harness import DEVICE, Work, our_training, race, table

# Shape -> preset, vocabulary, sequences, and tokens in each.
SHAPES = {
    "tiny": ("tiny", 512, 4, 64),
    "small": ("mini", 8192, 8, 256),
    "135m": ("smollm2-135m", 49152, 2, 512),
    "135m-4": ("smollm2-135m", 49152, 4, 512),
    "1b": ("llama3.2-1b", 128256, 4, 2048),
}


def transformers_training(shape: str, compiled: bool, int8: bool = False) -> Work:
    import transformers

    import hardware
    from model import PRESETS
    from weight_formats import config_to_json

    preset, vocab, batch, length = SHAPES[shape]
    settings = config_to_json(replace(PRESETS[preset], vocab_size=vocab))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings, use_cache=False)).to(DEVICE)
    if int8:
        from torchao import quantize_
        from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig

        quantize_(model.model.layers, Int8MixedPrecisionTrainingConfig(module_swap=True))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model) if compiled else model
    if DEVICE.type == "cuda":
        torch.set_float32_matmul_precision("high")

    def work() -> float:
        tokens = torch.randint(vocab, (batch, length), device=DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=hardware.has_fast_bf16(DEVICE)):
            loss = forward(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return tokens.numel()

    return work


def our_settings(shape: str) -> dict[str, object]:
    preset, vocab, batch, length = SHAPES[shape]
    return {"model.preset": preset, "model.vocab_size": vocab, "train.batch_size": batch, "data.seq_len": length}


def main() -> None:
    import hardware
    from model import PRESETS, Llama

    for shape in sys.argv[1:] or (["1b"] if DEVICE.type == "cuda" else ["small", "135m"]):
        preset, vocab, batch, length = SHAPES[shape]
        results = race(
            {
                "transformers, eager": partial(transformers_training, shape, compiled=False),
                "transformers, compiled": partial(transformers_training, shape, compiled=True),
                "flatllama": partial(our_training, our_settings(shape)),
            }
            | (
                {}
                if shape == "small"
                else {
                    "flatllama, int8_mixed": partial(our_training, our_settings(shape) | {"quant.mode": "int8_mixed"})
                }
            )
            | (
                {"transformers, compiled, torchao int8": partial(transformers_training, shape, True, int8=True)}
                if DEVICE.type == "cuda"
                else {}
            )
        )
        with torch.device("meta"):
            flops = Llama(replace(PRESETS[preset], vocab_size=vocab)).flops_per_token(length)
        peak = max(hardware.peak_flops(DEVICE, hardware.training_dtypes("auto", DEVICE)[1]) for _ in range(5))
        peers = [
            result for name, result in results.items() if name in ("transformers, eager", "transformers, compiled")
        ]
        fastest, leanest = max(peers, key=lambda r: r.rate), min(r.memory_mb for r in peers)
        table(
            [
                f"{preset}, {batch} × {length}",
                "tokens/s",
                "ratio",
                f"of {peak / 1e9:,.0f} GFLOP/s",
                "peak MB",
                "ratio",
                "start, s",
            ],
            *(
                [
                    name,
                    f"{r.rate:,.0f}",
                    f"{r.times(fastest):.2f}",
                    f"{r.rate * flops / peak:.0%}",
                    f"{r.memory_mb:,.0f}",
                    f"{r.memory_mb / leanest:.2f}",
                    f"{r.warm_up_s:.0f}",
                ]
                for name, r in results.items()
            ),
        )
        if int8 := results.get("flatllama, int8_mixed"):
            print(f"int8_mixed against our own floats: {int8.times(results['flatllama']):.2f}")


if __name__ == "__main__":
    main()
