"""The command line that generate.py and evaluate.py share: which model, and how it is asked."""

import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from support.formats.chat_mark import is_chat_tuned
from support.reading import chat
from support.reading.files import decode_text
from support.reading.prompts import Prompt
from support.running.hardware import DTYPES
from support.running.messages import UserError
from tokenizer import Tokenizer

TEXT_FLAGS = ("--prompt", "--system", "--stop", "--pattern")  # whose values may start with a minus


def model_parser(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    add = parser.add_argument
    add("model", help="a model's folder, a run's folder, a Meta folder or a hub name")
    add("--dtype", choices=["auto", *DTYPES], default="auto", help="default: as stored")
    add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    add("--quant", choices=["none", "int8"], default="none", help="quantize the weights on loading")
    add("--base", default="", help="for an adapter: its base model, in place of the one that it names")
    add("--chat", action=BooleanOptionalAction, help="apply the chat template; default: to a chat model's questions")
    add("--system", help="a system message, for every conversation that has none")
    add("--template_args", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="as data.template_args")
    add("--stop", action="append", type=with_newlines, default=[], help="a text or a special token's name; repeatable")
    add("--prompt_field", default="", help="in rows: the column of the prompt")
    add("--response_field", default="", help="the column of the response, which is scored, and is no part of a prompt")
    add("--text_field", default="text", help="the column of a text, which is scored whole, or continued")
    return parser


def with_newlines(text: str) -> str:
    """A shell passes '\\n' as two characters, and a stop that never matched would go unnoticed."""
    return text.replace("\\n", "\n")


def parse_flags(parser: ArgumentParser) -> Namespace:
    args = parser.parse_args(join_text_values(sys.argv[1:]))
    if has_template_flags(args):
        if args.chat is False:
            parser.error("--system and --template_args are for the chat template; drop --no-chat")
        args.chat = True
    return args


def join_text_values(arguments: list[str]) -> list[str]:
    """argparse takes a value such as `---` or `-?[0-9]+` for a flag, unless it is joined to its own flag by `=`."""
    words: list[str] = []
    for word in arguments:
        is_flag = word.startswith("--") and word[2:3].isalpha()
        if words and words[-1] in TEXT_FLAGS and not is_flag:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def has_template_flags(args: Namespace) -> bool:
    return args.system is not None or bool(args.template_args)


def apply_template_flags(args: Namespace, tokenizer: Tokenizer, prompts_only: bool = False) -> None:
    system = None if args.system is None else decode_text(os.fsencode(args.system), "--system")
    chat.set_defaults(tokenizer, system, args.template_args, prompts_only=prompts_only)


def asks_in_template(args: Namespace, tokenizer: Tokenizer) -> bool:
    """Whether a file's questions go through the chat template. Without a flag, a model is asked as it was taught."""
    return is_chat_tuned(tokenizer) if args.chat is None else args.chat


def as_asked(prompt: Prompt, args: Namespace, in_template: bool) -> Prompt:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if in_template else prompt
    if args.chat is False:
        raise UserError("these rows have turns or a system message, which need the chat template; drop --no-chat")
    return prompt
