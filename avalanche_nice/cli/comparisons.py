"""`compare` and `report`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from avalanche_nice.cli import options


def add_commands(commands: Any) -> None:
    summary = "run methods x budgets x seeds, and write the report"
    parser = commands.add_parser("compare", help=summary, description=summary)
    options.add_config_options(parser)
    options.add_execution_options(parser)
    parser.set_defaults(handler=_compare)

    summary = "write results.csv, the tables and the HTML page again"
    parser = commands.add_parser("report", help=summary, description=summary)
    parser.add_argument("out", metavar="DIR", type=Path, help="the output folder of a comparison")
    parser.set_defaults(handler=_report)


def _compare(arguments: Namespace) -> int:
    config = options.config_of(arguments)

    from avalanche_nice.experiments.folder import ERROR
    from avalanche_nice.experiments.plan import plan_runs
    from avalanche_nice.experiments.sweep import sweep

    execution, arguments.out = options.execution_of(arguments), options.out_of(arguments)
    records = sweep(plan_runs(config, execution.device), arguments.out, execution)
    _report(arguments)
    failed = [record for record in records if "history" not in record]
    for record in failed:
        log = arguments.out / "runs" / record["run"] / ERROR
        print(f"error: {record['method']} failed: {record.get('error')} (see {log})", file=sys.stderr)
    return 1 if failed else 0


def _report(arguments: Namespace) -> None:
    from avalanche_nice.experiments.report import write_report

    print(f"{write_report(arguments.out)}\n\nReport: {arguments.out / 'report.html'}")
