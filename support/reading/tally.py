"""What became of some files, counted as they are read."""

import zlib
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """What became of some files, for start-up to show. The first four are keyed by file name."""

    rows: Counter[str] = field(default_factory=Counter)  # documents or examples that are used
    tokens: Counter[str] = field(default_factory=Counter)  # tokens that joined the stream
    sequences: Counter[str] = field(default_factory=Counter)  # rows that are a sequence of their own
    digests: dict[str, int] = field(default_factory=dict)  # a checksum of the file's tokens
    left_out: Counter[str] = field(default_factory=Counter)  # a reason -> rows
    unused: Counter[str] = field(default_factory=Counter)  # a field that nothing reads -> rows that fill it
    controls: Counter[str] = field(default_factory=Counter)  # a control token -> times it is spelt and stays text
    skipped: dict[str, str] = field(default_factory=dict)  # a file that is left out -> the reason
    truncated: int = 0  # examples that lost some targets to seq_len
    cache: str = ""  # the folder of the cache entry

    def __post_init__(self) -> None:
        for name in ("rows", "tokens", "sequences", "left_out", "unused", "controls"):
            setattr(self, name, Counter(getattr(self, name)))  # JSON gives them back as dicts

    def add(self, file: str, tokens: bytes, rows: int) -> None:
        self.rows[file] += rows
        self.digests[file] = zlib.crc32(tokens, self.digests.get(file, 0))
