"""The installed `flatllama` command, which is also what `torchrun -m flatllama train ...` runs."""

import importlib
import sys

COMMANDS = {
    "train": "train",
    "generate": "generate",
    "evaluate": "evaluate",
    "convert": "convert_weights",
    "tokenizer": "tokenizer",
    "plot": "plot",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    usage = f"usage: flatllama {{{','.join(COMMANDS)}}} ...\nEach command has its own --help."
    if name in ("-h", "--help"):
        return print(usage)
    if name not in COMMANDS:
        print(f"error: there is no command {name!r}\n{usage}", file=sys.stderr)
        sys.exit(2)
    sys.argv[:2] = [f"flatllama {name}"]
    importlib.import_module(f"flatllama.{COMMANDS[name]}").main()


if __name__ == "__main__":
    main()
