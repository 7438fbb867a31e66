"""The `sleep-paper` command."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from avalanche_nice.cli.options import add_device_option, add_set_option, positive

# Each experiment's default config. The case study has a network and data of its own.
DEFAULT_CONFIGS = {
    "phases": "sleep/mnist",
    "transfer": "sleep/mnist",
    "overlap": "sleep/patches",
    "spread": "sleep/patches",
    "case-study": "",
    "correlations": "sleep/mnist",
    "degradation": "sleep/mnist",
}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("sleep-paper", help="repeat one experiment of the sleep paper")
    add = parser.add_argument
    add("experiment", choices=DEFAULT_CONFIGS)
    add("config", metavar="CONFIG", nargs="?", help="a YAML file or a shipped config (default: the paper's)")
    add("--trials", metavar="N", type=positive, help="run seeds 0 to N-1 (default: the config's seeds)")
    add("--data-root", metavar="DIR", help="holds the standard data sets, or receives them (default: data)")
    add_set_option(parser, "change config keys, such as settings.sleep.when=end")
    add_device_option(parser)
    add("--out", metavar="DIR", type=Path, help="the output folder (default: under results/sleep-paper)")
    parser.set_defaults(handler=_run)


def _run(arguments: Namespace) -> None:
    name = arguments.experiment
    if not DEFAULT_CONFIGS[name] and (arguments.config or arguments.set):
        raise ValueError(f"{name} has fixed settings; leave out CONFIG and --set.")

    from avalanche_nice.experiments.papers.sleep import EXPERIMENTS, Study, write_finding
    from avalanche_nice.experiments.running.sweep import choose_device

    config = arguments.config or DEFAULT_CONFIGS[name]
    out = arguments.out or Path("results", "sleep-paper", f"{name}-{Path(config).stem}".rstrip("-"))
    # A folder that cannot be made should not cost the whole experiment.
    out.mkdir(parents=True, exist_ok=True)
    changes = {"data": {"root": arguments.data_root}} if arguments.data_root else {}
    study = Study(config, arguments.set, arguments.trials, choose_device(arguments.device), changes)
    finding = EXPERIMENTS[name](study)
    write_finding(finding, out)
    print(finding.summary.to_string(float_format="{:.3g}".format))
    print(f"Numbers and figure.png are in {out}")
