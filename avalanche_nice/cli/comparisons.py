"""`compare` and `report`."""

from argparse import Namespace
from pathlib import Path

from avalanche_nice.cli import options


def add_commands(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "compare", "run methods x budgets x seeds, and write the report", _compare, resumes=True
    )
    options.add_config_options(parser)
    options.add_execution_options(parser)

    parser = options.add_command(
        commands, "report", "write results.csv, the tables and the HTML page again", _report
    )
    parser.add_argument("out", metavar="DIR", type=Path, help="the output folder of a comparison")


def _compare(arguments: Namespace) -> int:
    config = options.config_of(arguments)

    from avalanche_nice.experiments.config.plan import plan_runs
    from avalanche_nice.experiments.running.sweep import sweep

    execution, arguments.out = options.execution_of(arguments), options.out_of(arguments)
    records = sweep(plan_runs(config, execution.device), arguments.out, execution)
    _report(arguments)
    return options.report_failures(records, arguments.out)


def _report(arguments: Namespace) -> None:
    from avalanche_nice.experiments.reporting.report import write_report

    print(f"{write_report(arguments.out)}\n\nReport: {arguments.out / 'report.html'}")
