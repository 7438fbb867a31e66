"""What a reader must know before comparing the rows of a report that several commands have filled."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from avalanche_nice.experiments.running.folder import Record, budget_name, row_name


def caveats(shown: list[Record], stored: list[Record]) -> Iterator[str]:
    """One sentence for each; `shown` are the current records among all that are `stored`."""
    for dataset in dict.fromkeys(record["dataset"] for record in shown):
        own = [record for record in shown if record["dataset"] == dataset]
        finished = [record for record in own if "history" in record]
        ever_finished = [record for record in stored if record["dataset"] == dataset and "history" in record]
        for note in (
            *_unlike_rows(finished),
            *_missing_seeds(own, finished),
            *_hidden_runs(own, ever_finished),
        ):
            yield f"{dataset}: {note}"


def run_warnings(records: list[Record]) -> dict[str, str]:
    """Each warning that was raised in these runs, and the runs that raised it."""
    seeds: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for record in records:
        for scores in record["history"]:
            for message in scores.get("warnings", ()):
                seeds[message][row_name(record)].add(record["seed"])
    return {message: _listed(rows) for message, rows in seeds.items()}


def model_of(record: Record) -> str:
    recipe = dict(record["model"])
    return f"{recipe.pop('name')}({', '.join(f'{key}={recipe[key]}' for key in sorted(recipe))})"


def _unlike_rows(finished: list[Record]) -> Iterator[str]:
    if versions := _disagreement(finished, _version_of):
        yield f"the rows come from different versions of avalanche_nice: {versions}."
    if models := _disagreement(finished, model_of):
        yield f"the rows use different models: {models}."
    replaying = [record for record in finished if "mem_size" in record["keywords"]]
    for budget in sorted({record["budget"] for record in replaying}):
        alike = [record for record in replaying if record["budget"] == budget]
        if sizes := _disagreement(alike, lambda record: f"{record['keywords']['mem_size']} inputs"):
            yield f"the rows at {budget_name(budget)} have different memories: {sizes}."
    starved = [
        each for each in replaying if each["keywords"]["mem_size"] < len(set().union(*each["episodes"]))
    ]
    if starved:
        rows = ", ".join(sorted(set(map(row_name, starved))))
        yield f"{rows} can store fewer inputs than there are classes; a larger budget gives replay more."


def _missing_seeds(shown: list[Record], finished: list[Record]) -> Iterator[str]:
    asked = Counter(map(row_name, shown))
    for row, count in (asked - Counter(map(row_name, finished))).items():
        yield f"{row} has no result for {count} of {asked[row]} seed(s)."


def _hidden_runs(shown: list[Record], ever_finished: list[Record]) -> Iterator[str]:
    """A result goes unmentioned only if a later one, for the same row, seed and data, stands in its place."""
    in_view = {(row_name(each), each["seed"], each["data_key"]) for each in shown if "history" in each}
    latest = max(ever_finished, key=lambda record: record["requested_at"], default=None)
    seeds_by_cause: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for record in ever_finished:
        if (row_name(record), record["seed"], record["data_key"]) in in_view:
            continue
        if latest and _version_of(record) != _version_of(latest):
            cause = f"come from version {_version_of(record)}. To have them in the means, run them again"
        elif record["data_key"] != shown[0]["data_key"]:
            cause = "used other data or episodes. To see both, run one with --set name=NAME"
        else:
            cause = "used other settings or code. Repeat their command to bring them back"
        seeds_by_cause[cause][row_name(record)].add(record["seed"])
    for cause, rows in sorted(seeds_by_cause.items()):
        yield f"{sum(map(len, rows.values()))} earlier run(s) are not shown ({_listed(rows)}): they {cause}."


def _listed(seeds: dict[str, set[int]]) -> str:
    return "; ".join(f"{row}, seed {' '.join(map(str, sorted(seeds[row])))}" for row in sorted(seeds))


def _version_of(record: Record) -> str:
    return record["versions"]["avalanche_nice"]


def _disagreement(records: list[Record], value_of: Callable[[Record], str]) -> str | None:
    rows = defaultdict(set)
    for record in records:
        rows[value_of(record)].add(row_name(record))
    parts = [f"{value} for {', '.join(sorted(names))}" for value, names in rows.items()]
    return "; ".join(parts) if len(parts) > 1 else None
