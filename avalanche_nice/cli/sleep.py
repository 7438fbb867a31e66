"""The `sleep-paper` command."""

from argparse import Namespace
from pathlib import Path

from avalanche_nice.cli import options
from avalanche_nice.training.files import check_writable, write_keeping_earlier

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


def add_commands(commands: options.Commands) -> None:
    parser = options.add_command(commands, "sleep-paper", "repeat one experiment of the sleep paper", _run)
    add = parser.add_argument
    add("experiment", choices=DEFAULT_CONFIGS)
    add("config", metavar="CONFIG", nargs="?", help="a YAML file or a shipped config (default: the paper's)")
    add(
        "--trials",
        metavar="N",
        type=options.positive,
        help="run seeds 0 to N-1 (default: the config's seeds)",
    )
    add("--data-root", metavar="DIR", help="holds the standard data sets, or receives them (default: data)")
    options.add_set_option(parser, "change config keys, such as settings.sleep.when=end")
    options.add_device_option(parser)
    add("--out", metavar="DIR", type=Path, help="the output folder (default: under results/sleep-paper)")


def _run(arguments: Namespace) -> None:
    name = arguments.experiment
    if not DEFAULT_CONFIGS[name] and (arguments.config or arguments.set):
        raise ValueError(f"{name} has fixed settings; leave out CONFIG and --set.")

    from avalanche_nice.experiments.papers.sleep import EXPERIMENTS, Study

    config = arguments.config or DEFAULT_CONFIGS[name]
    out = arguments.out or Path("results", "sleep-paper", f"{name}-{Path(config).stem}".rstrip("-"))
    check_writable(out)
    changes = {"data": {"root": arguments.data_root}} if arguments.data_root else {}
    study = Study(config, arguments.set, arguments.trials, options.device_of(arguments), changes)
    finding = EXPERIMENTS[name](study)
    write_keeping_earlier(out, finding.files())
    print(finding.summary.to_string(float_format="{:.3g}".format))
    print(f"Numbers and figure.png are in {out}")
