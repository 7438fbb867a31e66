"""`tune`, `forget-relearn` and `activations`: other questions to ask of a config."""

from argparse import Namespace

from avalanche_nice.cli import options


def add_commands(commands: options.Commands) -> None:
    summary = "search each method's settings on validation data, and write a config"
    parser = options.add_command(commands, "tune", summary, _tune, resumes=True)
    options.add_config_options(parser)
    add = parser.add_argument
    add("--search", choices=["grid", "evolution"], default="grid", help="default: grid")
    add("--trials", metavar="N", type=options.positive, default=40, help="for evolution (default: 40)")
    add(
        "--population",
        metavar="N",
        type=options.positive,
        default=8,
        help="trials in a generation (default: 8)",
    )
    options.add_execution_options(parser)

    summary = "trace the accuracy on episode 1 through training"
    parser = options.add_command(commands, "forget-relearn", summary, _forget_relearn, resumes=True)
    options.add_config_options(parser)
    add = parser.add_argument
    add(
        "--every",
        metavar="N",
        type=options.positive,
        default=1,
        help="updates between evaluations (default: 1)",
    )
    meaning = "epochs of each episode to trace by update; later ones get one point (default: 1)"
    add("--traced-epochs", metavar="N", type=options.positive, default=1, help=meaning)
    options.add_execution_options(parser)

    summary = "rank NICE's neurons by how well they recognise episode 1"
    options.add_config_options(options.add_command(commands, "activations", summary, _activations))


def _tune(arguments: Namespace) -> None:
    from avalanche_nice.experiments.running.tuning import Search, describe, tune
    from avalanche_nice.experiments.terminal import printable

    config, out = options.config_of(arguments), options.out_of(arguments) / "tuning"
    seeds = config.seeds if arguments.seeds else config.seeds[:1]
    budgets = config.budgets if arguments.budgets else Search.budgets
    search = Search(arguments.search, tuple(seeds), tuple(budgets), arguments.trials, arguments.population)
    for best in tune(config, search, out, options.execution_of(arguments)):
        changes = describe(best.changes) or "the config's own settings"
        print(printable(f"{best.method}: validation accuracy {best.accuracy:.1f} with {changes}"))
    print(f"Config: {out / 'tuned.yaml'}")


def _forget_relearn(arguments: Namespace) -> int:
    from avalanche_nice.experiments.config.plan import Trace, plan_runs
    from avalanche_nice.experiments.papers.analyses import write_relearning
    from avalanche_nice.experiments.reporting.tables import as_text, rounded
    from avalanche_nice.experiments.running.sweep import sweep

    as_in_paper = {"methods": ["der", "fdr", "er", "agem", "nice"], "budgets": [4], "seeds": [0]}
    config, execution = options.config_of(arguments, as_in_paper), options.execution_of(arguments)
    out, trace = (
        options.out_of(arguments) / "forget-relearn",
        Trace(every=arguments.every, epochs=arguments.traced_epochs),
    )
    runs = [run.model_copy(update={"trace": trace}) for run in plan_runs(config, execution.device)]
    records = sweep(runs, out, execution)
    if finished := [record for record in records if "history" in record]:
        print(f"Accuracy on episode 1 (%)\n{as_text(rounded(write_relearning(finished, out)))}")
        print(f"\nPicture: {out / 'forget_relearn.png'}")
    return options.report_failures(records, out)


def _activations(arguments: Namespace) -> None:
    from avalanche_nice.experiments.config.plan import plan_runs
    from avalanche_nice.experiments.papers.analyses import write_activations

    config = options.config_of(arguments, {"methods": ["nice"], "budgets": [1], "seeds": [0]})
    device, out = options.device_of(arguments), options.out_of(arguments) / "activations"
    run, *others = plan_runs(config, device)
    if others:
        raise ValueError("activations shows one run; give one method, one seed and one budget.")
    accuracy = write_activations(run, device, out)
    print(f"The forest recognises episode 1 with {accuracy:.1f}% balanced out-of-bag accuracy.")
    print(f"Picture: {out / 'activations.png'}")
