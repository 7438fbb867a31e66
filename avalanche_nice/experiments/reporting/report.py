"""Writing results.csv, the tables and the HTML page from the runs in an output folder."""

import base64
import html
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from avalanche_nice.experiments.reporting import classes, figures, tables
from avalanche_nice.experiments.reporting.caveats import caveats, model_of, run_warnings
from avalanche_nice.experiments.running import folder
from avalanche_nice.experiments.running.folder import Record
from avalanche_nice.experiments.terminal import printable
from avalanche_nice.serving.confusions import Confusions
from avalanche_nice.training.files import write_file

_TITLES = {
    "accuracy": "Final accuracy (%)",
    "average_accuracy": "Average incremental accuracy (%)",
    "forgetting": "Average forgetting (%)",
}
_FIGURE_NAME = r"\d+_(episodes|memory|time|neurons|confusions_\d+)"
_COLUMNS_NOTE = " Accuracy is that after the last episode, and average the mean of that after each episode."
_NOTE = "Mean ± sample standard deviation over seeds."
_PAPER_NOTE = " The paper's figures are from the NICE supplement's Tables 4 and 5, under its full protocol."
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<link rel="icon" href="data:,"><title>Continual learning comparison</title><style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ border-bottom: 1px solid #ccc; margin-top: 2.5rem; overflow-wrap: anywhere }}
h3 {{ margin: 1.8rem 0 .4rem }}
p, li, summary {{ overflow-wrap: anywhere }}
.table {{ overflow: auto; max-width: 100% }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .4rem 0 }}
th, td {{ padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #e5e5e5; white-space: nowrap }}
th:first-child, td:first-child, .text th, .text td, .mistakes :is(th, td):nth-child(2) {{ text-align: left }}
.text td {{ white-space: normal; vertical-align: top }}
.text td:first-child {{ white-space: nowrap }}
.classes td:first-child, .mistakes td {{ white-space: normal; max-width: 12rem; overflow-wrap: break-word }}
.classes .table {{ display: inline-block; max-height: 27.2rem; border: 1px solid #ccc }}
.classes table {{ margin: 0 }}
.classes th {{ position: sticky; top: 0; background: #fff }}
.matrix {{ font-size: 13px }}
.matrix :is(th, td) {{ padding: .2rem .4rem; border: 0; font-weight: 400; text-align: right }}
.matrix tbody td {{ min-width: 1.5rem; border: 1px solid #eee; text-align: center }}
.matrix thead th {{ vertical-align: bottom; text-align: center }}
.matrix thead span {{ writing-mode: vertical-rl; rotate: 180deg }}
.warnings {{ background: #fff8e1; border-left: 4px solid #e0a800; padding: .5rem 1rem .5rem 2rem;
  max-height: 16rem; overflow-y: auto }}
details {{ margin: .4rem 0 }}
summary {{ cursor: pointer }}
figure {{ display: inline-block; margin: .8rem 1.6rem .8rem 0; vertical-align: top; max-width: 100% }}
figcaption {{ font-weight: 600 }}
img {{ max-width: 100%; height: auto }}
</style></head><body><h1>Continual learning comparison</h1>
{}
</body></html>
"""


def write_report(out: Path) -> str:
    """Write every file of the report, and return its tables as text."""
    with folder.updating(out) as stored:
        records = folder.current(stored)
        finished = [record for record in records if "history" in record]
        note = _NOTE + _PAPER_NOTE * any(record["paper"] for record in finished)
        cautions = [printable(f"Note: {each}") for each in caveats(records, stored)]
        page = [f"<p>{html.escape(each)}</p>" for each in (note + _COLUMNS_NOTE, *cautions)]
        page += _unfinished(records)
        markdown = [note, *map(tables.markdown_text, cautions)]
        latex = [f"% {each}" for each in (note.replace("±", "+-"), *cautions)]
        for measure, title in _TITLES.items() if finished else ():
            table = tables.measure_table(records, measure)
            markdown.append(f"## {title}\n\n{tables.as_markdown(table)}")
            latex.append(f"% {title}\n{tables.as_latex(table)}")
        for stale in out.glob("figures/*.png"):
            if re.fullmatch(_FIGURE_NAME, stale.stem):
                stale.unlink()
        text = []
        for number, (dataset, group) in enumerate(groupby(finished, lambda record: record["dataset"]), 1):
            own = list(group)
            overview, confusions = tables.overview(own), classes.confusions_by_row(own)
            text.append(f"{printable(dataset)}\n{tables.as_text(overview)}")
            page += [f"<h2>{html.escape(dataset)}</h2>", tables.as_html(overview), *_warnings(own)]
            for name, caption, figure in _figures(own):
                page.append(_embedded(figure, caption, out / "figures" / f"{number}_{name}.png"))
            if confusions:
                table = tables.rounded(classes.accuracy_by_class(confusions))
                title = tables.markdown_text(printable(f"{dataset}: accuracy by class (%)"))
                markdown.append(f"## {title}\n\n{tables.as_markdown(table)}")
                page.append(
                    f"<h3>Accuracy by class (%)</h3><p>All {len(table)} classes, the hardest first.</p>"
                )
                page.append(f"<div class=classes>{tables.as_html(table)}</div>")
                page += _mistakes(confusions, out / "figures", number)
            page += ["<h3>Settings</h3>", f"<div class=text>{tables.as_html(_settings(own))}</div>"]
        write_file(out / "tables.md", "\n\n".join(markdown) + "\n")
        write_file(out / "tables.tex", "\n\n".join(latex) + "\n")
        write_file(out / "report.html", _PAGE.format("\n".join(page)))
    return "\n\n".join([*text, *cautions])


def _warnings(records: list[Record]) -> list[str]:
    items = [
        f"<li><b>{html.escape(printable(runs))}:</b> {html.escape(printable(message))}</li>"
        for message, runs in run_warnings(records).items()
    ]
    return ["<h3>Warnings</h3>", f"<ul class=warnings>{''.join(items)}</ul>"] if items else []


def _figures(records: list[Record]) -> Iterator[tuple[str, str, Figure]]:
    """A chart needs two dots to tell more than the table does."""
    if any(len(record["history"]) > 1 for record in records):
        yield "episodes", "Accuracy over episodes", figures.accuracy_over_episodes(records)
    results = folder.results_table(records)
    for name, cost in (("memory", "memory_bytes"), ("time", "train_seconds")):
        if (results.groupby(["method", "budget"])[cost].mean() > 0).sum() > 1:
            yield name, f"Accuracy against {name}", figures.accuracy_against(records, cost)
    # The only layer of a linear model is its outputs, which are the classes.
    if record := next((record for record in records if len(record["neurons"]) > 1), None):
        caption = f"Neuron allocation ({record['method']}, seed {record['seed']})"
        yield "neurons", caption, figures.neuron_allocation(record)


def _mistakes(rows: dict[str, Confusions], home: Path, number: int) -> Iterator[str]:
    yield "<h3>Mistakes</h3><p>Test samples after the last episode, summed over seeds.</p>"
    for place, (row, confusions) in enumerate(rows.items(), 1):
        yield f"<details{' open' * (place == 1)}><summary>{html.escape(printable(row))}</summary>"
        if len(worst := classes.worst_mistakes(confusions)):
            table = tables.as_html(tables.rounded(worst))
            yield f"<figure class=mistakes><figcaption>Worst mistakes</figcaption>{table}</figure>"
            counts, caption = confusions.matrix(), "Confusion matrix: a row is a class, a column an answer"
            if len(counts.columns) <= classes.MOST_CLASSES_IN_A_TABLE:
                yield f"<figure><figcaption>{caption}</figcaption>{classes.matrix_as_html(counts)}</figure>"
            else:
                path = home / f"{number}_confusions_{place}.png"
                yield _embedded(figures.confusion_matrix(counts), caption, path)
        else:
            yield "<p>Every test sample was answered correctly.</p>"
        yield "</details>"


def _embedded(figure: Figure, caption: str, path: Path) -> str:
    picture, caption = figures.as_png(figure), html.escape(caption)
    write_file(path, picture)
    source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    image = f'<img alt="{caption}" width="{figure.get_figwidth() * 90:.0f}" src="{source}">'
    return f"<figure><figcaption>{caption}</figcaption>{image}</figure>"


def _unfinished(records: list[Record]) -> list[str]:
    rows = [
        {name: record[name] for name in ("dataset", "method", "seed")}
        | {"budget": folder.budget_name(record["budget"]), "cause": record.get("error", "not finished yet")}
        for record in records
        if "history" not in record
    ]
    title = f"<summary>{len(rows)} run(s) without a result</summary>"
    return [f"<details open class=text>{title}{tables.as_html(pd.DataFrame(rows))}</details>"] if rows else []


def _settings(records: list[Record]) -> pd.DataFrame:
    rows = [
        {
            "method": record["method"],
            "budget": folder.budget_name(record["budget"]),
            "model": model_of(record),
            "device": f"{record['device']}, {record['threads']} thread(s)",
            "settings": ", ".join(
                f"{key}={value}" for key, value in (record["training"] | record["keywords"]).items()
            ),
        }
        for record in records
    ]
    return pd.DataFrame(rows).drop_duplicates()
