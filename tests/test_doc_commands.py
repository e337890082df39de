"""Every command that a page of the docs shows in a block, run as it is written, on tiny stand-ins."""

import glob
import json
import os
import re
import shlex
import subprocess

import pytest

from helpers import ROOT, SAMPLE_TEXT, cli, oracle, random_llama, run, save_model

# Those that do not run here, each with its reason.
ELSEWHERE = {
    r"make |pytest|flatllama |TEXT=": "tests/test_install.py and the pipeline's test run these",
    r"python benchmarks/": "tests/test_check_device.py runs the check, and timings are no tests",
    r"torchrun --n(nodes|proc_per_node 8)|sbatch ": "it needs GPUs",
    r"hf |pip |python llama\.cpp|llama-|lm_eval |vllm ": "it needs a network, or another program",
}
PROGRAMS = r"python |torchrun |echo |BASE=|" + "|".join(ELSEWHERE)
# tests/test_changing.py has the first of these, and the others have tests of their own below.
PAGES = sorted({path.name for path in ROOT.glob("docs/*.md")} - {"changing.md", "experiments.md", "post-training.md"})
SHORT = "--train.steps=2 --train.batch_size=2 --train.eval_rows=1 --train.sample_tokens=1 --train.compile=false"
SMALL = "--model.dim=24 --model.n_layers=1 --model.n_heads=2 --model.n_kv_heads=1"
CHATS = [{"prompt": f"What follows {i}?", "completion": str(i + 1)} for i in range(40)]


def blocks_of(page):
    """(language, text) for each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M | re.S)


def commands_of(page):
    text = "".join(block for language, block in blocks_of(page) if not language).replace("\\\n", " ")
    for name, value in re.findall(r'^(\w+)="([^"]*)"', text, re.M):
        text = text.replace(f"${name}", value.replace("\n", " "))
    lines = [line for line in text.splitlines() if re.match(PROGRAMS, line) and not line.startswith("BASE=")]
    return [line for line in lines if not any(re.match(pattern, line) for pattern in ELSEWHERE)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def models(tmp_path_factory, text_file):
    """A model, a tokenizer with a token added, a run and an adapter."""
    folder = tmp_path_factory.mktemp("models")
    save_model(random_llama(dim=32, n_heads=2, n_layers=1, max_seq_len=512), folder / "model")
    theirs = oracle("transformers").AutoTokenizer.from_pretrained(folder / "model")
    theirs.add_tokens(["<new>"])
    theirs.save_pretrained(folder / "more_tokens")
    run(folder / "run", text_file, {"train.steps": 2, "model.max_seq_len": 512})
    unset = dict.fromkeys(["model.dim", "model.n_layers", "model.n_heads", "model.n_kv_heads"])
    run(folder / "lora", text_file, unset | {"train.steps": 2, "model.init": folder / "model", "lora.rank": 2})
    return folder


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, models, page):
    """The files that the docs name, in a new working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("my_files", "corpus", "held_out", "runs"):
        (tmp_path / name).mkdir()
    texts = ("my_files/a.txt", "corpus/a.txt", "held_out/a.txt", "held_out.txt", "a.txt", "b.txt")
    for number, name in enumerate(texts):
        (tmp_path / name).write_text(SAMPLE_TEXT[9000 * number :][:9000], encoding="utf-8")
    for name in ("chats.jsonl", "private.jsonl", "prompts.jsonl"):
        write_rows(tmp_path / name, CHATS)
    write_rows(tmp_path / "public.jsonl", [{"prompt": "Hello", "completion": "Hi"}])
    write_rows(tmp_path / "gsm8k.jsonl", [{"question": "What is 3 + 4?", "answer": "3 + 4 = 7\n#### 7"}])
    write_rows(tmp_path / "quiz.jsonl", [{"question": "2 + 2?", "choices": ["four", "five"], "answer": "four"}])
    (tmp_path / "FILE.toml").write_text("[data]\nseq_len = 32")

    links = {"configs": ROOT / "configs", "my_adapter": models / "lora/adapter"}
    links |= {f"runs/{name}": models / "run" for name in ("tiny", "a", "b", "base", "chat")}
    links |= {"runs/lora": models / "lora"}
    if page == "fine-tuning.md":  # the page on data learns its own
        links["my_tokenizer"] = models / "more_tokens"
    for name, target in links.items():
        os.symlink(target, name)

    # A page shows a file of its own as: ... `name`: and then a block in that file's language.
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    for name, content in re.findall(
        r"`([\w-]+\.(?:csv|jsonl))`[^`]*:\n\n```(?:csv|jsonl?)\n(.*?)^```", text, re.M | re.S
    ):
        if not (tmp_path / name).exists():  # of some, it shows only the first row
            (tmp_path / name).write_text(content, encoding="utf-8")
    return {name: str(models / "model") for name in ("MODEL", *re.findall(r"HuggingFaceTB/[\w-]+", text))}


def shortened(script, words, model):
    """Further flags, which leave the command's own as they are but for its sizes."""
    if script == "generate.py" or "answer" in words:
        return ["--max_new_tokens=2"]
    if script == "tokenizer.py" and "train" in words:
        return ["--vocab_size=400"]
    if script != "train.py":
        return []
    more = []
    if "configs/fineweb-124m.toml" in words:  # whose shards and tokenizer are downloads
        more += ["--data.train=corpus/", "--data.val=held_out/", "--data.tokenizer=bytes", "--data.seq_len=32"]
    if "--train.dry_run" in words:
        return [*more, "--train.batch_size=8"]
    if "--train.tokens" in words:  # it is short already
        return more
    if "configs/lora.toml" in words:
        more += [f"--model.init={model}"]
    elif "--model.init" not in words:
        more += SMALL.split()
    return [*more, *SHORT.split()]


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)])
def test_the_commands_of_a_page_run(page, stand_ins):
    for line in commands_of(page):
        words = [stand_ins.get(word, word) for word in shlex.split(line, comments=True)]
        stdin = "Hello\n"
        if "|" in words:  # echo TEXT | python ...
            stdin = words[words.index("|") - 1]
            words = words[words.index("|") + 1 :]
        _, script, *arguments = words
        result = cli(script, *arguments, *shortened(script, arguments, stand_ins["MODEL"]), stdin=stdin)
        assert result.returncode == 0, f"{line}\n{result.stderr}"


def unrolled(page):
    """The arguments of each call of python, in a page whose blocks are a shell script."""
    script = "".join(block for language, block in blocks_of(page) if language in ("", "sh"))
    return subprocess.check_output(["bash", "-fc", f'python() {{ echo "$@"; }}\n{script}'], text=True)


def test_the_commands_of_the_page_on_post_training_run(tmp_path, monkeypatch, models):
    monkeypatch.chdir(tmp_path)
    assert cli("pipeline/questions.py", "runs/pipeline/data").returncode == 0
    for path in tmp_path.glob("runs/pipeline/data/*.jsonl"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:20]))
    os.symlink(models / "model", "runs/pipeline/chat")
    for line in unrolled("post-training.md").splitlines():
        if not re.search(r"(dpo|grpo)-[12]", line):  # one seed is enough
            script, *words = (each for word in line.split() for each in (sorted(glob.glob(word)) or [word]))
            more = SHORT.split() if "--model.init" in words else shortened(script, words, "")
            result = cli(script, *words, *more)
            assert result.returncode == 0, f"{line}\n{result.stderr}"


def test_the_loops_of_the_page_on_experiments_give_its_groups(tmp_path, monkeypatch, text_file):
    monkeypatch.chdir(tmp_path)
    os.symlink(ROOT / "configs", "configs")
    blocks = blocks_of("experiments.md")
    tables = ""
    for line in unrolled("experiments.md").replace("@stdlib", str(text_file)).splitlines():
        script, *words = (each for word in line.split() for each in (sorted(glob.glob(word)) or [word]))
        if script == "train.py":
            length = "--train.tokens_per_parameter=1e-9" if "--model.depth" in words else "--train.steps=1"
            words += [length, *SHORT.split()[1:], f"--data.train={text_file}"]
        result = cli(script, *words)
        assert result.returncode == 0, f"{line}\n{result.stderr}"
        tables += result.stdout if script == "plot.py" else ""
    shown = "".join(block for language, block in blocks if block.startswith("|"))
    assert [row.split("|")[1:3] for row in tables.splitlines()] == [row.split("|")[1:3] for row in shown.splitlines()]


def test_no_command_of_ours_is_passed_over_for_the_way_it_is_written():
    for page in PAGES:
        for language, block in blocks_of(page):
            for line in block.splitlines() if language in ("", "sh", "bash") else ():
                if re.match(r"\S*(python|torchrun)\S* .*\.py", line):
                    assert not language and re.match(PROGRAMS, line), (page, line)
