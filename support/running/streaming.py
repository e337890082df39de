"""The text of a completion, as its tokens come."""

from collections.abc import Callable, Sequence
from typing import Any

from support.reading.prompts import END_THINK, THINK, Reply, opens_thinking, split_thinking
from support.running.prompt_checks import AnyPrompt, checked_prompt_ids
from tokenizer import TextStream, Tokenizer

Stops = Sequence[str | int] | None
Writer = Callable[[Any], object]  # takes a str, or bytes if the prompt is bytes


class StreamedText:
    """The text of one completion, in whole characters, up to its first stop token or stop text.

    A stop text counts only after the model's thinking, if it opens with a <think> block. `on_text` is given each piece
    once it is certain. The thinking goes to `on_thinking` in its place, if there is one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: AnyPrompt,
        max_seq_len: int,
        stop: Stops = (),
        on_text: Writer | None = None,
        on_thinking: Writer | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.prompt_ids = checked_prompt_ids(tokenizer, prompt, max_seq_len)
        self.stop_ids, self.stop_texts = split_stops(tokenizer, stop)
        self.on_text = on_text
        self.on_thinking = on_thinking or on_text
        self.is_bytes = isinstance(prompt, bytes)  # then `text` has a character of Latin-1 for each byte
        self.starts_in_thinking = not isinstance(prompt, str | bytes) and opens_thinking(tokenizer, self.prompt_ids)
        continues_text = isinstance(prompt, str) and prompt != ""  # then a space before the first word is real
        self.decoder = TextStream(tokenizer, continues_text, "latin-1" if self.is_bytes else "utf-8")
        self.text = ""
        self.written = 0  # characters of `text` that have been passed on
        self.token_count = 0
        self.has_stopped = False

    def add(self, token: int) -> bool:
        """Take the next token, and return whether it ends the completion."""
        self.token_count += 1
        if token in self.stop_ids:
            self.has_stopped = True
            self.finish()
            return True
        name = self.tokenizer.names.get(token)
        self.text += name if name in (THINK, END_THINK) else self.decoder.add(token)  # special tokens decode to nothing
        start = self.answer_start()
        stop_positions = [self.text.index(stop, start) for stop in self.stop_texts if stop in self.text[start:]]
        if stop_positions:
            self.has_stopped = True
            self.text = self.text[: min(stop_positions)]
            self._write_until(len(self.text))
            return True
        self._write_until(self._certain_length())
        return False

    def finish(self) -> None:
        """No more tokens will come, so pass on what was held back."""
        self.text += self.decoder.finish()
        self._write_until(len(self.text))

    def answer_start(self) -> int:
        """Where the text after the thinking starts; the text's end while the model still thinks."""
        if not self.starts_in_thinking and not self.text.lstrip().startswith(THINK):
            return 0
        answer = self.text.partition(END_THINK)[2].lstrip()
        return len(self.text) - len(answer)

    @property
    def result(self) -> str | bytes:
        return self._as_prompt_type(self.text)

    @property
    def reply(self) -> Reply:
        """The thinking and the answer. A model that ends its turn has answered, even if it never wrote </think>."""
        return split_thinking(self.text, is_open=self.starts_in_thinking and not self.has_stopped)

    def _certain_length(self) -> int:
        """The end of the text is held back while it may yet grow into <think> or into a stop text."""
        if THINK.startswith(self.text.lstrip()):
            return self.written
        for start in range(self.written, len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self.stop_texts):
                return start
        return len(self.text)

    def _write_until(self, end: int) -> None:
        start = self.written
        self.written = end
        thinking_length = max(0, self.answer_start() - start)
        thinking = self.text[start:end][:thinking_length]
        answer = self.text[start:end][thinking_length:]
        if thinking and self.on_thinking:
            self.on_thinking(self._as_prompt_type(thinking))
        if answer and self.on_text:
            self.on_text(self._as_prompt_type(answer))

    def _as_prompt_type(self, text: str) -> str | bytes:
        return text.encode("latin-1") if self.is_bytes else text


class WrittenAnswer(StreamedText):
    """An answer is never blank, so no stop text ends it before it has begun. A base model may open with a newline."""

    def answer_start(self) -> int:
        answer = self.text[super().answer_start() :].lstrip()
        return len(self.text) - len(answer)


def answer_text(tokenizer: Tokenizer, ids: Sequence[int], prompt_ids: Sequence[int] = ()) -> str:
    """What a model has answered with these ids, without its thinking, which the prompt may have opened."""
    stream = StreamedText(tokenizer, "", max_seq_len=1)
    stream.starts_in_thinking = opens_thinking(tokenizer, prompt_ids)
    if not any(stream.add(token) for token in ids):
        stream.finish()
    return stream.reply.answer.strip()  # some templates put spaces around an answer


def split_stops(tokenizer: Tokenizer, stop: Stops) -> tuple[set[int], list[str]]:
    """The ids and the texts that end a completion. `stop` adds to the tokenizer's own ids, and None means none."""
    if stop is None:
        return set(), []
    if isinstance(stop, str):
        stop = [stop]
    ids = set(tokenizer.stop_ids)
    texts = []
    for item in stop:
        if not isinstance(item, str):
            ids.add(item)
        elif item in tokenizer.special:
            ids.add(tokenizer.special[item])
        elif item:
            texts.append(item)
    return ids, texts
