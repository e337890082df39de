"""What became of some files, counted as they are read."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Report:
    documents: Counter[str] = field(default_factory=Counter)  # a file -> its documents, which joined the stream
    sequences: Counter[str] = field(default_factory=Counter)  # a file -> its examples or ready-made rows
    digests: dict[str, int] = field(default_factory=dict)  # a file -> a checksum of its tokens
    left_out: Counter[str] = field(default_factory=Counter)  # a reason -> rows
    unused: Counter[str] = field(default_factory=Counter)  # a field that nothing reads -> rows that fill it
    controls: Counter[str] = field(default_factory=Counter)  # a control token -> times it is spelt and stays text
    chats: int = 0  # examples that the chat template laid out
    truncated: int = 0  # examples that lost some targets to seq_len
    longest: int = 0  # the tokens that the longest example feeds to a model
    only_for: int = 0  # the seq_len, if another would have given other tokens
    fingerprint: str = ""

    # These are not kept in the cache.
    cache: str = ""  # the folder of the entry
    skipped: dict[str, str] = field(default_factory=dict)  # a file that is left out -> the reason
    index: dict[str, np.ndarray] = field(default_factory=dict)  # "documents" and "sequences" -> (start, end, hash)s
    no_hold_out: str = ""  # why not

    def __post_init__(self) -> None:
        for name in ("documents", "sequences", "left_out", "unused", "controls"):
            setattr(self, name, Counter(getattr(self, name)))  # JSON gives them back as dicts
