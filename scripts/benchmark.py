"""Time avalanche_nice beside its baselines, in one run, and print the ratios."""

import argparse
import platform
import warnings
from importlib import import_module
from pathlib import Path

import torch
from timings.common import Options

SECTIONS = ("nice", "augment", "backbones", "memory", "interfaces", "sleep", "replay", "commands")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)} (default: all)"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data-root", type=Path, help="real data sets; without it, data is generated")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to check that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")

    warnings.filterwarnings("ignore", "No loggers specified|no QP solver|NICE has no spare")
    torch.set_num_threads(arguments.threads)
    options = Options(arguments.device, arguments.data_root, arguments.quick)
    hardware = torch.cuda.get_device_name() if options.device.startswith("cuda") else platform.machine()
    print(f"{hardware}, {arguments.threads} threads, torch {torch.__version__}\n")
    print("| case | baseline | theirs | ours | ours / baseline | speed-up |\n|---|---|---|---|---|---|")
    for section in arguments.sections or SECTIONS:
        for row in import_module(f"timings.{section}").run(options):
            ratio = row.seconds / row.baseline_seconds
            amounts = f"{row.baseline_seconds:.3g} {row.unit} | {row.seconds:.3g} {row.unit}"
            figures = f"{amounts} | {ratio:.3g} | {1 / ratio:.1f}x"
            print(f"| {row.case} | {row.baseline} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
