"""The arguments that several commands share, and the objects made from them."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _SubParsersAction
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from avalanche_nice.experiments.config.schema import Config
    from avalanche_nice.experiments.running.sweep import Execution

Commands: TypeAlias = "_SubParsersAction[ArgumentParser]"
# It may return an exit status.
Handler = Callable[[Namespace], int | None]

_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}


def add_command(
    commands: Commands, name: str, summary: str, handler: Handler, resumes: bool = False
) -> ArgumentParser:
    """A command that `resumes` keeps its finished work when it is stopped."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler, resumes=resumes)
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_config_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "config",
        metavar="CONFIG",
        help="a YAML file, or a shipped config: quickstart, own-data, nice/mnist, ...",
    )
    add("--methods", metavar="M", help="nice, er, ... or package.module:Class", **_SEVERAL)
    add("--seeds", metavar="N", type=int, help="one run for each", **_SEVERAL)
    add("--budgets", metavar="K", type=float, help="memory, in multiples of NICE's", **_SEVERAL)
    add("--data-root", metavar="DIR", help="holds the standard data sets, or receives them (default: data)")
    add(
        "--dataset",
        metavar="PATH",
        help="your own .npz, CSV file or image folder, in place of the config's data",
    )
    add(
        "--backbone", metavar="NAME", help="embed images or text first: a Hugging Face name, a folder or auto"
    )
    add_set_option(parser, "change config keys, such as epochs=5 or settings.nice.lr=1e-3")
    add_device_option(parser)
    add("--out", metavar="DIR", type=Path, help="the output folder (default: results/CONFIG)")


def add_set_option(parser: ArgumentParser, meaning: str) -> None:
    parser.add_argument("--set", metavar="KEY=VALUE", default=[], help=meaning, **_SEVERAL)


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="D", default="auto", help="cpu, cuda or cuda:N (default: a GPU if one works)"
    )


def add_execution_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", metavar="N", type=positive, default=1, help="runs at a time, sharing the threads and GPUs")
    add("--threads", metavar="N", type=positive, help="CPU threads for each run (default: an equal share)")
    add("--cluster", choices=["slurm", "local"], help="submit the runs as a job array through submitit")
    add(
        "--resources",
        metavar="KEY=VALUE",
        default=[],
        help="submitit's, such as slurm_partition=gpu",
        **_SEVERAL,
    )


def config_of(arguments: Namespace, defaults: dict[str, Any] | None = None) -> "Config":
    """`defaults` replace the config's values, and yield to the command line's."""
    from avalanche_nice.experiments.config.files import load_config

    given = {key: value for key in ("methods", "seeds", "budgets") if (value := getattr(arguments, key))}
    data: dict[str, Any] = {"root": arguments.data_root} if arguments.data_root else {}
    if arguments.backbone:
        data["backbone"] = arguments.backbone
    if arguments.dataset:
        data |= {"source": str(Path(arguments.dataset).expanduser().absolute()), "test": None, "options": {}}
        given["name"] = None
    config = load_config(
        arguments.config, arguments.set, (defaults or {}) | given | ({"data": data} if data else {})
    )
    cache = config.data.cache or str(out_of(arguments).absolute() / "vectors")
    return config.model_copy(update={"data": config.data.model_copy(update={"cache": cache})})


def execution_of(arguments: Namespace) -> "Execution":
    from avalanche_nice.experiments.config.files import parse_override
    from avalanche_nice.experiments.running.sweep import Execution
    from avalanche_nice.training.devices import choose_devices, parse_device

    if arguments.resources and not arguments.cluster:
        raise ValueError("--resources needs --cluster.")
    resources = {key: value for text in arguments.resources for key, value in parse_override(text).items()}
    if arguments.cluster == "slurm":
        # The jobs run on other machines, where Slurm chooses their GPUs.
        is_auto = arguments.device == "auto"
        devices = [
            parse_device(device_of(arguments)).type if is_auto else str(parse_device(arguments.device))
        ]
    else:
        devices = choose_devices(arguments.device)
    return Execution(devices, arguments.jobs, arguments.threads, arguments.cluster, resources)


def device_of(arguments: Namespace) -> str:
    """For a command that computes in its own process."""
    from avalanche_nice.training.devices import choose_devices

    return choose_devices(arguments.device)[0]


def report_failures(records: list[dict[str, Any]], out: Path) -> int:
    """The exit status of a sweep."""
    from avalanche_nice.experiments.running.folder import ERROR
    from avalanche_nice.experiments.terminal import printable

    failed = [record for record in records if "history" not in record]
    for record in failed:
        log = out / "runs" / record["run"] / ERROR
        print(printable(f"error: {record['method']} failed: {record['error']} (see {log})"), file=sys.stderr)
    return 1 if failed else 0


def out_of(arguments: Namespace) -> Path:
    config = Path(arguments.config)
    return arguments.out or Path(
        "results", config.stem if config.is_file() else "-".join(config.with_suffix("").parts)
    )
