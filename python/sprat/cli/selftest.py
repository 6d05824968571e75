"""Compare the installed kernels with the reference. The exit status is 0 if they agree."""

import argparse
import itertools
import time

import torch

import sprat
from sprat.cli.options import add_device_argument, device_of
from sprat.formats.elements import FLOAT_ELEMENTS, dtype_name
from sprat.formats.scheme import Scheme
from sprat.runtime.architectures import Architecture
from sprat.runtime.backends import NATIVE_BACKENDS, status_on
from sprat.runtime.known_answers import Trial, experts_trial, quick_trial
from sprat.runtime.libraries import find_library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)


def run(options: argparse.Namespace) -> None:
    device, start = device_of(options), time.monotonic()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"sprat {sprat.__version__} with torch {torch.__version__}, on {name}")
    backends = _expected_backends(device)
    if not backends:
        raise RuntimeError(f"no kernels are installed for {device}; run `sprat doctor`")
    failed = [backend for backend in backends if not _passes(backend, device)]
    if failed:
        raise RuntimeError(f"FAILED for {', '.join(failed)}")
    print(f"Passed, in {time.monotonic() - start:.0f} s.")


def _expected_backends(device: torch.device) -> list[str]:
    """Those that are installed and are for this device, whether or not they load."""
    if device.type == "cpu":
        return [name for name, row in NATIVE_BACKENDS.items() if row.device_type == "cpu"]
    gpu = Architecture.of(device)
    return [
        name for name, row in NATIVE_BACKENDS.items() if gpu.could_use(row) and find_library(name)
    ]


def _passes(backend: str, device: torch.device) -> bool:
    status = status_on(backend, device)
    print(status, flush=True)
    if not status.usable:
        return False
    # Every option meets the small trial. The others reach more tiles and ways of dividing K.
    small = quick_trial()
    larger = [Trial(520, 2100, (1, 16, 40, 300), "silu"), experts_trial()]
    if device.type == "cuda":
        larger.append(Trial(4100, 160, (90, 2100), "relu"))
    passed = True
    for format in sprat.formats():
        runs = list(itertools.product([small], Scheme.every(format), FLOAT_ELEMENTS))
        runs += [(trial, Scheme.of(format), torch.float16) for trial in larger]
        faults = [
            (trial.fault(backend, device, scheme, dtype), scheme, dtype)
            for trial, scheme, dtype in runs
        ]
        count = sum(fault is not None for fault, *_ in faults)
        failures = [
            f"{scheme.options()} in {dtype_name(dtype)} {fault}"
            for fault, scheme, dtype in faults
            if fault
        ]
        if failures:
            print(f"  {format:11} FAILED {len(failures)} of {count}: {failures[0]}", flush=True)
        elif count:
            print(f"  {format:11} passed {count}", flush=True)
        passed &= not failures
    return passed
