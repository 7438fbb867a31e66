"""What a reader must know before comparing the rows of a report that several commands have filled."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from avalanche_nice.experiments.running.folder import Record, budget_name, row_name


def caveats(shown: list[Record], stored: list[Record]) -> Iterator[str]:
    """One sentence for each; `shown` are the current records among all that are `stored`."""
    for dataset, data_key in {record["dataset"]: record["data_key"] for record in shown}.items():
        own = [record for record in shown if record["dataset"] == dataset]
        finished = [record for record in own if "history" in record]
        if models := _disagreement(finished, model_of):
            yield f"{dataset}: the rows use different models: {models}."
        replaying = [record for record in finished if "mem_size" in record["keywords"]]
        for budget in sorted({record["budget"] for record in replaying}):
            alike = [record for record in replaying if record["budget"] == budget]
            if sizes := _disagreement(alike, lambda record: f"{record['keywords']['mem_size']} inputs"):
                yield f"{dataset}: the rows at {budget_name(budget)} have different memories: {sizes}."
        asked = Counter(map(row_name, own))
        for row, count in (asked - Counter(map(row_name, finished))).items():
            yield f"{dataset}: {row} has no result for {count} of {asked[row]} seed(s)."
        others = [each for each in stored if each["dataset"] == dataset and each["data_key"] != data_key]
        if hidden := sum("history" in record for record in others):
            yield (
                f"{dataset}: {hidden} earlier run(s) under this name used other data or episodes, and are "
                "not shown. To see both, run one with --set name=NAME."
            )


def model_of(record: Record) -> str:
    recipe = dict(record["model"])
    return f"{recipe.pop('name')}({', '.join(f'{key}={recipe[key]}' for key in sorted(recipe))})"


def _disagreement(records: list[Record], value_of: Callable[[Record], str]) -> str | None:
    rows = defaultdict(set)
    for record in records:
        rows[value_of(record)].add(row_name(record))
    parts = [f"{value} for {', '.join(sorted(names))}" for value, names in rows.items()]
    return "; ".join(parts) if len(parts) > 1 else None
