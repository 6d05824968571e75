"""Arguments that the subcommands share."""

import argparse

import torch

import sprat
from sprat.formats.elements import FLOAT_ELEMENTS, dtype_name
from sprat.formats.scheme import Scheme

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_ELEMENTS}


def add_layer_arguments(
    parser: argparse.ArgumentParser,
    default_dtype: str = "bfloat16, or float16 on GPUs older than 8.0",
    by_name: bool = False,
) -> None:
    if by_name:
        parser.add_argument(
            "--format",
            action="append",
            metavar="[NAME=]FORMAT",
            help="for all layers (default: w4a16), or those with this name; may be repeated. "
            f"One of {', '.join(sprat.formats())}",
        )
    else:
        parser.add_argument("--format", default="w4a16", choices=sprat.formats())
    parser.add_argument(
        "--group-size",
        type=_group_size,
        default="auto",
        help="inputs that share a scale, or 'channel' (default: the format's)",
    )
    parser.add_argument(
        "--element", help="the weights' type in fp6, fp8 or nf4: e2m3, e5m2, fp4..."
    )
    parser.add_argument("--input-element", help="the activations' type in fp8: e4m3 or e5m2")
    add_device_argument(parser)
    parser.add_argument("--dtype", choices=_DTYPES, help=f"default: {default_dtype}")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: cuda if there is one)")


def scheme_of(
    options: argparse.Namespace, dtype: torch.dtype, zero_point: bool | None = None
) -> Scheme:
    return Scheme.of(
        options.format,
        group_size=options.group_size,
        zero_point=zero_point,
        element=options.element,
        input_element=options.input_element,
        preferred=FLOAT_ELEMENTS[dtype],
    )


def formats_of(options: argparse.Namespace) -> str | dict[str, str]:
    formats: dict[str, str] = {}
    for argument in options.format or []:
        name, _, format = argument.rpartition("=")
        if formats.setdefault(name or "*", format) != format:
            raise ValueError(f"--format gives {name or 'all layers'} two formats")
    formats.setdefault("*", "w4a16")
    return formats if len(formats) > 1 else formats["*"]


def device_of(options: argparse.Namespace) -> torch.device:
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(
                f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs"
            )
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    elif device.type != "cpu":
        raise ValueError(f"--device must be cpu or cuda, not {device}")
    return device


def dtype_of(options: argparse.Namespace) -> torch.dtype | None:
    return _DTYPES.get(options.dtype)


def device_and_dtype(options: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    device = device_of(options)
    lacks_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return device, dtype_of(options) or (torch.float16 if lacks_bf16 else torch.bfloat16)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _group_size(text: str) -> int | str | None:
    if text == "auto":
        return text
    return None if text == "channel" else positive(text)
