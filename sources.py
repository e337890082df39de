"""From a run's data settings to its training set and its validation set."""

from pathlib import Path

from config import Config
from data import Corpus, find_files, load_corpus
from examples import Examples, holds_examples, load_examples
from model import ModelConfig
from tokenizer import Tokenizer

Data = Corpus | Examples


def load_data(config: Config, tokenizer: Tokenizer, shape: ModelConfig) -> tuple[Data, Data]:
    """The training and the validation set. Whether they are text or examples is told by their content."""
    d, batch_size = config.data, config.train.batch_size
    fields = (d.prompt_field, d.response_field) if d.prompt_field else ()
    is_examples = not d.raw and holds_examples(d.train, fields, d.text_field)
    if config.privacy.is_on and not is_examples:
        raise ValueError("privacy protects examples, and windows of text are not examples; give prompts and responses")
    if config.privacy.is_on and {*map(Path.resolve, find_files(d.train))} & {*map(Path.resolve, find_files(d.val))}:
        raise ValueError("data.val is part of data.train, and validation loss has no noise; give public examples")
    if d.pack and not (is_examples and shape.arch == "llama"):
        raise ValueError("data.pack is for a Llama on examples: text has no padding, and patches cannot be packed")
    if d.pack is None and is_examples:
        d.pack = shape.arch == "llama" and not config.privacy.is_on

    def load(sources: list[str]) -> Data:
        if is_examples:
            return load_examples(sources, tokenizer, d.seq_len, fields)
        return load_corpus(sources, tokenizer, d.seq_len, None if d.raw else d.text_field, d.cache_dir)

    train, val = (load(d.train), load(d.val)) if d.val else load(d.train).split(d.val_fraction or 0)
    if len(train) < batch_size and is_examples:
        raise ValueError(f"{len(train)} training examples are too few for one batch; lower train.batch_size")
    if len(train) < batch_size:
        raise ValueError(
            f"there is too little text for one batch: {train.token_count:,} training tokens, against "
            f"{batch_size} sequences of {d.seq_len}. Add text, or lower train.batch_size or data.seq_len"
        )
    return train, val
