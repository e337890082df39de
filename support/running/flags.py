"""The flags that several commands share."""

from argparse import ArgumentParser

from support.running.hardware import DTYPES


def add_model_arguments(parser: ArgumentParser) -> None:
    """The arguments of `load_model`."""
    parser.add_argument("model", help="a model's folder, a run's folder, a Meta folder or a hub name")
    parser.add_argument("--dtype", choices=["auto", *DTYPES], default="auto", help="default: as stored")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    parser.add_argument("--quant", choices=["none", "int8"], default="none", help="quantize the weights on loading")
    parser.add_argument("--base", default="", help="for an adapter: its base model, in place of the one that it names")
