import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import convert_weights
from convert_weights import load_model
from model import LlamaConfig, RopeScaling
from support.formats.export import adapter_files, export, model_files, write_folder
from support.formats.model_folders import check_adapter, open_adapter, open_config, open_weights
from support.running import checkpoint
from tokenizer import load_tokenizer

from helpers import as_transformers, random_llama, run, save_model, weights_of

TOKENS = torch.arange(64)[None] * 3 % 250
SIZES = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 128}


def read(path):
    return json.loads(path.read_text())


def save_theirs(model, folder):
    """As transformers saves it, with the bytes tokenizer."""
    save_model(random_llama(), folder)
    model.save_pretrained(folder)
    return model.eval()


def assert_opens_to(folder, theirs, length=64):
    ours = load_model(folder, device="cpu")[0]
    torch.testing.assert_close(ours(TOKENS[:, :length]), theirs(TOKENS[:, :length]).logits, atol=5e-5, rtol=0)


def test_linear_rope_gives_the_logits_of_transformers_in_and_out(tmp_path, transformers):
    config = transformers.LlamaConfig(**SIZES, rope_scaling={"rope_type": "linear", "factor": 4.0})
    assert_opens_to(tmp_path / "in", save_theirs(transformers.LlamaForCausalLM(config), tmp_path / "in"))
    export(open_weights(tmp_path / "in"), tmp_path / "out")
    assert read(tmp_path / "out/config.json")["rope_scaling"] == {"rope_type": "linear", "factor": 4.0}
    assert_opens_to(tmp_path / "in", transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize(("window", "context"), [(None, 128), (128, 128), (4096, 128), (16, 16)])
def test_mistral_opens_with_a_context_that_fits_its_window(tmp_path, transformers, window, context):
    config = transformers.MistralConfig(**SIZES, sliding_window=window)
    theirs = save_theirs(transformers.MistralForCausalLM(config), tmp_path / "in")
    weights = open_weights(tmp_path / "in")
    assert weights.config.max_seq_len == context
    assert_opens_to(tmp_path / "in", theirs, length=context)
    export(weights, tmp_path / "out")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(again) is type(theirs) and again.config.max_position_embeddings == 128
    assert again(TOKENS).logits.equal(theirs(TOKENS).logits)  # past the window too

    longer = replace(weights.config, max_seq_len=8192)  # as in a fine-tune on a longer context, which has no window
    files = model_files(longer, weights.tokenizer, torch.float32, declared=weights.declared)
    assert json.loads(files["config.json"])["sliding_window"] is None


# Every key of config.json that we write for a family must be one that transformers knows, for that family or for all.
OF_ALL_FAMILIES = {"torch_dtype", "rope_theta", "rope_scaling", "head_dim", "architectures", "model_type"}
EARLIER_KEYS = {"attention_bias": False, "qkv_bias": False, "qk_norm": False}  # as 0.3 wrote them for every family


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True}),
        ("mistral", {"n_heads": 6, "head_dim": 8}),
        ("qwen2", {"qkv_bias": True}),
        ("qwen3", {"qk_norm": True}),
    ],
)
def test_an_export_holds_only_its_familys_keys_also_from_an_earlier_folder(tmp_path, transformers, model_type, changes):
    model = random_llama(**changes, rope_scaling=RopeScaling(8))
    path = save_model(model, tmp_path / "earlier") / "config.json"
    written = read(path)
    earlier = EARLIER_KEYS | {key: changes[key] for key in EARLIER_KEYS if key in changes}
    path.write_text(json.dumps(written | earlier | {"logit_scale": 0.5, "flatllama_pretrained": True}))
    export(open_weights(tmp_path / "earlier"), tmp_path / "out")

    assert read(tmp_path / "out/config.json") == written | {"flatllama_pretrained": True}
    known = transformers.AutoConfig.for_model(model_type).to_dict().keys() | OF_ALL_FAMILIES
    assert written["model_type"] == model_type and written.keys() - known == {"flatllama_version"}
    assert open_weights(tmp_path / "out").config == open_weights(tmp_path / "earlier").config == model.config
    assert_opens_to(tmp_path / "earlier", transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


def test_a_token_that_is_added_where_there_was_padding_is_no_longer_suppressed(tmp_path):
    base = save_model(random_llama(vocab_size=260), tmp_path / "base")
    assert read(base / "generation_config.json")["suppress_tokens"] == [257, 258, 259]
    spec = read(base / "tokenizer.json")
    spec["added_tokens"].append(spec["added_tokens"][-1] | {"id": 257, "content": "<|new|>"})
    (base / "tokenizer.json").write_text(json.dumps(spec))
    export(open_weights(base), tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json")["suppress_tokens"] == [258, 259]


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight"])
def test_tied_weights_open_under_either_name(tmp_path, absent):
    theirs = as_transformers(model := random_llama(tie_embeddings=True))
    tensors = {name: tensor.clone() for name, tensor in theirs.state_dict().items() if name != absent}
    save_file(tensors, save_model(model, tmp_path) / "model.safetensors")
    assert_opens_to(tmp_path, theirs)


def test_weights_that_differ_are_untied_whatever_the_config_says(tmp_path):
    path = save_model(model := random_llama(), tmp_path / "in") / "config.json"
    path.write_text(json.dumps(read(path) | {"tie_word_embeddings": True}))
    assert_opens_to(tmp_path / "in", as_transformers(model))
    export(open_weights(tmp_path / "in"), tmp_path / "out")
    assert read(tmp_path / "out/config.json")["tie_word_embeddings"] is False


LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "rope_scaling": LINEAR},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "rope_theta": 900.0},
        {"rope_parameters": LINEAR, "rope_theta": 900.0},
        {"rope_scaling": LINEAR | {"type": "dynamic", "rms_norm_eps": 0.5}},
        {"rope_scaling": LLAMA3 | {ORIGINAL: 64}, ORIGINAL: 16},
        {"rope_scaling": LLAMA3},
    ],
)
def test_rope_that_is_set_twice_is_read_as_transformers_reads_it(tmp_path, transformers, changes):
    path = save_model(random_llama(), tmp_path / "in") / "config.json"
    path.write_text(json.dumps(read(path) | changes))
    assert_opens_to(tmp_path / "in", transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in"))
    export(open_weights(tmp_path / "in"), tmp_path / "out")
    assert_opens_to(tmp_path / "in", transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize("other", ["shards", "pytorch_model.bin", "named.safetensors"])
def test_of_two_sets_of_weights_we_take_the_one_that_transformers_takes(tmp_path, transformers, capsys, other):
    folder = save_model(random_llama(), tmp_path / "in")
    os.utime(folder / "model.safetensors", (0, 0))
    newer = as_transformers(random_llama(1)).state_dict()
    if other == "shards":
        shutil.copytree(save_model(random_llama(1), tmp_path / other, shard_bytes=99_000), folder, dirs_exist_ok=True)
    elif other == "pytorch_model.bin":
        torch.save(newer, folder / other)
    else:
        save_file(newer, folder / other)
        (folder / "config.json").write_text(json.dumps(read(folder / "config.json") | {"transformers_weights": other}))
    assert_opens_to(folder, transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert ("is newer" in capsys.readouterr().err) == (other != "named.safetensors")


def test_a_model_opens_whatever_else_lies_in_its_folder(tmp_path):
    folder = save_model(model := random_llama(), tmp_path / "in")
    (folder / "params.json").write_text('{"dim": 32}')
    (folder / "tokenizer.model").unlink()
    for name in ("model", "checkpoint-5"):
        save_model(random_llama(1), folder / name)
    assert_opens_to(folder, as_transformers(model))


def test_of_weights_in_several_dtypes_the_config_names_the_one_to_load(tmp_path, transformers):
    folder = save_model(random_llama(), tmp_path)
    tensors = {
        name: t.clone() if "embed" in name else t.bfloat16()
        for name, t in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(read(folder / "config.json") | {"dtype": "float32", "torch_dtype": "bfloat16"})
    )
    assert_opens_to(folder, transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    "changes",
    [
        {"max_seq_len": 2**40},
        {"rope_theta": 1e30},
        {"norm_eps": 0.0},
        {"rope_scaling": RopeScaling(1e20, 1.0, 4.0, 2**40)},
        {"n_heads": 6, "head_dim": 8},
    ],
)
def test_an_extreme_shape_opens_again_here_and_in_transformers(tmp_path, transformers, changes):
    model = random_llama(**changes)
    convert_weights.save_model(model, load_tokenizer("bytes"), tmp_path)
    assert open_weights(tmp_path).config == model.config
    assert_opens_to(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    "changes",
    [{"max_seq_len": 2**70}, {"rope_theta": 1e300}, {"norm_eps": -1.0}, {"rope_scaling": RopeScaling(float("inf"))}],
)
def test_a_shape_that_would_not_open_again_is_refused_before_training(changes):
    with pytest.raises(ValueError, match="cannot be right"):
        model_files(LlamaConfig(257, 8, 1, 2, **changes), load_tokenizer("bytes"), torch.float32)


def test_an_alpha_that_would_not_open_again_is_refused_before_training(tmp_path):
    weights = open_weights(save_model(random_llama(), tmp_path))
    settings = {"rank": 2, "alpha": 1e300, "dropout": 0, "targets": ["q_proj"]}
    with pytest.raises(ValueError, match="alpha.*cannot be right"):
        adapter_files(str(tmp_path), weights, weights.tokenizer, settings)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_vocabulary_grows_as_in_transformers(tmp_path, is_tied):
    theirs = as_transformers(model := random_llama(tie_embeddings=is_tied))
    theirs.resize_token_embeddings(260, mean_resizing=True)  # the mean, plus noise of a billionth of the covariance
    export(open_weights(save_model(model, tmp_path / "in")).with_vocabulary(260), tmp_path / "out")
    tokens = torch.tensor([[1, 259, 256, 257]])
    ours = load_model(tmp_path / "out", device="cpu")[0]
    torch.testing.assert_close(ours.head_weight, theirs.lm_head.weight, atol=5e-5, rtol=0)
    torch.testing.assert_close(ours.embed_tokens.weight, theirs.model.embed_tokens.weight, atol=5e-5, rtol=0)
    assert ours(tokens).shape == (1, 4, 260) and ours.config.tie_embeddings == is_tied


@pytest.mark.parametrize(("size", "rows"), [(259, 264), (270, 270)])
def test_rows_that_only_padded_the_vocabulary_become_the_mean_of_the_trained_ones(tmp_path, size, rows):
    model = random_llama(vocab_size=264)
    grown = open_weights(save_model(model, tmp_path)).with_vocabulary(size, known=257)
    assert grown.config.vocab_size == rows
    for name, before in model.state_dict().items():
        expected = before
        if name in ("embed_tokens.weight", "lm_head.weight"):
            expected = torch.cat([before[:257], before[:257].mean(0).repeat(rows - 257, 1)])
        torch.testing.assert_close(grown.read(name), expected)


def test_of_trainers_checkpoints_the_newest_opens(tmp_path):
    for step in (500, 1000):
        save_model(random_llama(step), tmp_path / f"checkpoint-{step}")
    assert open_weights(tmp_path).folder.name == "checkpoint-1000"


def test_a_checkpoint_is_read_in_full_only_to_verify_it(tmp_path, text_file):
    run(tmp_path, text_file, {"train.steps": 1})
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "checkpoints/step_1/tokenizer_config.json").write_text("{}")
    for source in (tmp_path, tmp_path / "checkpoints/step_1"):
        assert open_weights(source, verify=False).folder.name == "step_1"
        with pytest.raises(checkpoint.Damaged):
            open_weights(source)


# The hub, as its cache holds it.


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """example/base, whose tag v1 and whose main branch are different models."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--example--base"
    (repository / "refs").mkdir(parents=True)
    for seed, name in ((1, "v1"), (2, "main")):
        save_model(random_llama(seed, max_seq_len=64 * seed), repository / "snapshots" / (str(seed) * 40))
        (repository / "refs" / name).write_text(str(seed) * 40)


def write_adapter(folder, base, weights):
    settings = {"rank": 2, "alpha": 2, "dropout": 0, "targets": ["q_proj"]}
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight".format
    tensors = [(name("A"), torch.ones(2, 64)), (name("B"), torch.ones(64, 2))]
    write_folder(folder, adapter_files(base, weights, load_tokenizer("bytes"), settings), tensors, stem="adapter_model")
    return folder


def test_an_adapter_records_the_commit_of_its_base_and_is_merged_into_that(tmp_path, hub):
    os.mkdir("example")  # a folder of the organisation's name is not the model
    assert open_weights("example/base").revision == "2" * 40
    assert open_config("example/base", "v1").max_seq_len == 64
    adapter = write_adapter(tmp_path / "adapter", "example/base", open_weights("example/base", "v1"))
    assert read(adapter / "adapter_config.json")["revision"] == "1" * 40
    merged = open_weights(adapter)
    assert merged.is_merged and merged.revision == "1" * 40
    assert merged.read("lm_head.weight").equal(random_llama(1).lm_head.weight)

    (adapter / "flatllama.json").unlink()  # PEFT's adapters have only the revision to tell
    check_adapter(open_adapter(adapter), open_weights("example/base", "v1"))
    with pytest.raises(ValueError, match="set model.revision to 1111"):
        check_adapter(open_adapter(adapter), open_weights("example/base"))

    shutil.copytree(adapter, tmp_path / "hub/models--example--adapter/snapshots" / ("3" * 40))
    assert open_config("example/adapter", "3" * 40).max_seq_len == 64


@pytest.mark.parametrize(
    ("error", "advice"),
    [("GatedRepoError", "Gated.*hf auth login"), ("RepositoryNotFoundError", "no such folder.*NotFound")],
)
def test_a_model_that_the_hub_withholds_gets_advice(monkeypatch, error, advice):
    def refuse(*_, **__):
        raise getattr(huggingface_hub.errors, error)("401", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(OSError, match=advice):
        open_weights("example/base")


def test_an_adapter_can_be_pointed_at_a_base_that_has_moved(tmp_path):
    base = save_model(random_llama(), tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", str(base), open_weights(base))
    expected = weights_of(adapter)
    moved = str(base.rename(tmp_path / "moved"))
    with pytest.raises(ValueError, match="--base"):
        open_weights(adapter)
    torch.testing.assert_close(load_model(adapter, device="cpu", base=moved)[0].state_dict(), expected, atol=0, rtol=0)
    with pytest.raises(ValueError, match="not the model that this adapter was trained on"):
        open_weights(adapter, base=str(save_model(random_llama(1), tmp_path / "other")))
    with pytest.raises(OSError, match="adapter_config.json"):
        open_weights(moved, base=moved)


def test_a_merge_keeps_what_its_base_declared_and_nothing_that_is_untrue(tmp_path, transformers):
    config = transformers.LlamaConfig(**SIZES | {"hidden_size": 64}, pad_token_id=7, attention_dropout=0.1)
    theirs = transformers.LlamaForCausalLM(config)
    theirs.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=256, max_length=128)
    save_theirs(theirs, base := tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", str(base), open_weights(base))
    (adapter / "generation_config.json").unlink()  # as Trainer saves one: with a tokenizer, and without this
    export(weights := open_weights(adapter), tmp_path / "out", "bf16")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (merged.config.pad_token_id, merged.config.attention_dropout, merged.dtype) == (7, 0.1, torch.bfloat16)
    assert (merged.generation_config.temperature, merged.generation_config.do_sample) == (0.6, True)
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}

    weights.config = replace(weights.config, max_seq_len=512, rope_theta=1e6)  # as a fine-tune may set them
    export(weights, tmp_path / "longer")
    longer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "longer")
    assert longer.config.rope_parameters["rope_theta"] == 1e6 and longer.generation_config.max_length == 512
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "longer").model_max_length == 512


def test_an_adapter_with_a_tokenizer_stops_where_its_base_does(tmp_path):
    base = save_model(random_llama(vocab_size=258), tmp_path / "base")
    spec = read(base / "tokenizer.json")
    spec["added_tokens"].append(spec["added_tokens"][-1] | {"id": 257, "content": "<|done|>"})
    (base / "tokenizer.json").write_text(json.dumps(spec))
    (base / "generation_config.json").write_text('{"eos_token_id": [256, 257]}')
    adapter = write_adapter(tmp_path / "adapter", str(base), open_weights(base))
    shutil.copy(base / "tokenizer.json", adapter)
    (adapter / "generation_config.json").unlink()
    export(open_weights(adapter), tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json")["eos_token_id"] == [256, 257]


def test_a_context_of_0_is_blamed_on_the_folder_and_not_on_a_prompt(tmp_path):
    path = save_model(random_llama(), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 0}))
    with pytest.raises(ValueError, match="config.json.*max_seq_len"):
        load_model(path.parent)
