"""A stored run's manifest as today's code would have written it, so that no other code need know its age.

Version 1 was written by 0.1, 0.2 and 0.3, and each of those added keys.
"""

from typing import Any

Info = dict[str, Any]  # the JSON of a checkpoint's manifest

# What a run did, if it is older than the key.
BEFORE_THE_KEY = {
    "data.hold_out": "end",
    "data.allow_lossy_tokenizer": True,
    "train.recipe": "uniform",
    "train.keep_every": 0,
}
UNRECORDED = "unrecorded"  # for "validation": the first checkpoints do not say which rows their loss is of


def upgrade(manifest: Info) -> Info:
    return _from_version_1(manifest) if manifest["version"] == 1 else manifest


def _from_version_1(manifest: Info) -> Info:
    settings = BEFORE_THE_KEY | manifest["settings"]
    identity = {"method": "Method"} | BEFORE_THE_KEY | manifest["identity"]
    steps = manifest.get("steps") or settings["train.steps"]  # which 0.1 did not record if it was given in epochs

    # What was chosen for the run, and is a resolved setting today.
    settings["train.steps"] = steps
    settings["optim.vector_lr"] = settings["optim.lr"]
    if not settings["model.init"] and "model.patch_size" not in identity:
        settings |= {key: identity.get(key, False) for key in ("model.attention_bias", "model.qk_norm")}
    if settings["model.init"] and settings["data.tokenizer"]:
        settings["model.vocab_size"] = identity["model.vocab_size"]  # it dropped any added tokens
    if settings["model.init"] and settings.get("model.rope_scaling_factor"):
        scaling = identity["model.rope_scaling"]
        settings["model.rope_scaling_original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        settings["model.max_seq_len"] = identity["model.max_seq_len"]

    missing: Info = {
        "device": "cpu",
        "row": None,
        "val_loss": None,
        "health": manifest.get("val_loss"),
        "validation": UNRECORDED,
        "starts_decay": False,
    }
    known = {
        "steps": steps,
        "settings": settings,
        "identity": identity,
        "origin": manifest.get("origin") or {},
        "files": manifest.get("files") or {},
        "tokens": manifest.get("tokens") or manifest["step"] * settings["train.batch_size"] * settings["data.seq_len"],
        "seconds": manifest.get("seconds") or 0.0,
    }
    return missing | manifest | known
