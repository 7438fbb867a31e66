"""Writing results.csv, the tables and the HTML page from the runs in an output folder."""

import base64
import html
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from avalanche_nice.experiments.reporting import figures, tables
from avalanche_nice.experiments.reporting.caveats import caveats, model_of
from avalanche_nice.experiments.running import folder
from avalanche_nice.experiments.running.folder import Record
from avalanche_nice.experiments.terminal import printable
from avalanche_nice.training.files import write_file

_TITLES = {"accuracy": "Final accuracy (%)", "forgetting": "Average forgetting (%)"}
_NOTE = "Mean ± sample standard deviation over seeds."
_PAPER_NOTE = " The paper's figures are from the NICE supplement's Tables 4 and 5, under its full protocol."
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<link rel="icon" href="data:,"><title>Continual learning comparison</title><style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ border-bottom: 1px solid #ccc; margin-top: 2.5rem; overflow-wrap: anywhere }}
.table {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 1rem 0 }}
th, td {{ padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #e5e5e5; white-space: nowrap }}
th:first-child, td:first-child, details th, details td {{ text-align: left }}
details td:last-child {{ white-space: normal }}
figure {{ display: inline-block; margin: .8rem .8rem .8rem 0; vertical-align: top }}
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
        has_paper = any(record["paper"] for record in finished)
        note = _NOTE + _PAPER_NOTE * has_paper
        cautions = [printable(f"Note: {each}") for each in caveats(records, stored)]
        page = [*(f"<p>{html.escape(each)}</p>" for each in (note, *cautions)), *_unfinished(records)]
        text = []
        for stale in out.glob("figures/*.png"):
            if re.fullmatch(r"\d+_(episodes|memory|time|neurons)", stale.stem):
                stale.unlink()
        for number, (dataset, group) in enumerate(groupby(finished, lambda record: record["dataset"]), 1):
            own = list(group)
            overview = tables.overview(own)
            text.append(f"{printable(dataset)}\n{tables.as_text(overview)}")
            page += [f"<h2>{html.escape(dataset)}</h2>", tables.as_html(overview)]
            for name, caption, figure in _figures(own):
                page.append(_embedded(figure, caption, out / "figures" / f"{number}_{name}.png"))
            page.append(f"<details><summary>Settings</summary>{tables.as_html(_settings(own))}</details>")
        markdown = [note, *map(tables.markdown_text, cautions)]
        latex = [f"% {each}" for each in (note.replace("±", "+-"), *cautions)]
        for measure, title in _TITLES.items() if finished else ():
            table = tables.measure_table(records, measure)
            markdown.append(f"## {title}\n\n{tables.as_markdown(table)}")
            latex.append(f"% {title}\n{tables.as_latex(table)}")
            page += [f"<h2>{title}</h2>", tables.as_html(table)] if len(text) > 1 or has_paper else []
        write_file(out / "tables.md", "\n\n".join(markdown) + "\n")
        write_file(out / "tables.tex", "\n\n".join(latex) + "\n")
        write_file(out / "report.html", _PAGE.format("\n".join(page)))
    return "\n\n".join([*text, *cautions])


def _figures(records: list[Record]) -> Iterator[tuple[str, str, Figure]]:
    yield "episodes", "Accuracy over episodes", figures.accuracy_over_episodes(records)
    yield "memory", "Accuracy against memory", figures.accuracy_against(records, "memory_bytes")
    yield "time", "Accuracy against time", figures.accuracy_against(records, "train_seconds")
    if record := next((record for record in records if record["neurons"]), None):
        caption = f"Neuron allocation ({record['method']}, seed {record['seed']})"
        yield "neurons", caption, figures.neuron_allocation(record)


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
    return [f"<details open>{title}{tables.as_html(pd.DataFrame(rows))}</details>"] if rows else []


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
