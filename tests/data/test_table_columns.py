"""Dates, missing cells, free text and workbooks."""

import datetime

import numpy as np
import pandas as pd
import pytest

from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source, read_unlabelled
from avalanche_nice.data.tables.kinds import kind_of


@pytest.fixture
def load(tmp_path):
    def loaded(text, **settings):
        (tmp_path / "first.csv").write_text(text)
        return load_source(
            DataSettings(source=str(tmp_path / "first.csv"), **{"episodes": 1} | settings)
        ).train

    return loaded


@pytest.fixture
def query(tmp_path):
    def read(first, text):
        (tmp_path / "later.csv").write_text(text)
        return next(
            read_unlabelled([tmp_path / "later.csv"], DataSettings(source=""), InputFormat.of(first))
        )[1]

    return read


@pytest.mark.parametrize(
    "dates",
    [
        ("2020-02-03", "2020-01-14T12:00:00"),
        ("2020/2/3", "2020-01-14 13:00+01:00"),
        ("3.2.2020", "14.01.2020 12:00"),
        ("03/02/2020", "14/01/2020 12:00"),
        ("2/3/2020", "1/14/2020 12:00"),
        ("3 Feb 2020", "14-JAN-2020 12:00"),
        ('"February 3, 2020"', "Jan. 14 2020 12:00"),
    ],
)
def test_dates_become_days_and_a_later_file_follows_the_first(load, query, dates):
    first = load(f"on,label\n{dates[0]},a\n{dates[1]},b\n")
    assert first.inputs.tolist() == [[33], [13.5]]
    assert query(first, f"on\n{dates[0]}\n").inputs.tolist() == [[33]]


def test_missing_cells_get_the_training_means_and_are_reported(load, query):
    first = load("size,sex,label\n1,m,a\nNA,m,a\n5,f,b\n6,,b\n,m,b\n")
    assert first.inputs[:, :3].tolist() == [[1, 0, 1], [4, 0, 1], [5, 1, 0], [6, 0.25, 0.75], [4, 0, 1]]
    assert first.notes == ("missing cells in first.csv, filled with the training mean: size 2, sex 1",)
    later = query(first, "size,sex\n?,\n100,f\n")
    assert (
        later.inputs[:, :3].tolist() == [[4, 0.25, 0.75], [100, 1, 0]] and "size 1, sex 1" in later.notes[0]
    )


def test_later_episodes_do_not_move_the_fills(load):
    assert load("size,label\n1,a\n3,a\n,a\n900,b\n", episodes=2).inputs[2].tolist() == [2]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["2 tickets to Rome please", "where is my card?", "hi"], "text"),
        (["我的卡在哪里", "我想订两张票"], "text"),
        (["dark red", "light blue"] * 5, "category"),
        (["neither agree nor disagree", "strongly agree with it"] * 9, "category"),
        (["n/a", "1.5"], "number"),
    ],
)
def test_free_text_is_told_from_categories(cells, kind):
    assert kind_of(cells) == kind


def test_free_text_without_a_backbone_names_the_remedy(load):
    with pytest.raises(ValueError, match="--backbone"):
        load("text,intent\nmy card broke,a\nbook a train,b\nlost my card,a\n")


def test_a_workbook_reads_as_its_first_table(tmp_path):
    path = tmp_path / "book.xlsx"
    rows = [
        ["Birds", None, None],
        [None] * 3,
        ["mass", "seen", "label"],
        [4.851, datetime.date(2020, 1, 3), "None"],
        [3, None, 7],
    ]
    with pd.ExcelWriter(path) as book:
        pd.DataFrame(["A cover"]).to_excel(book, sheet_name="cover", header=False, index=False)
        for sheet in ("data", "notes"):
            pd.DataFrame(rows).to_excel(book, sheet_name=sheet, header=False, index=False)
    table = load_source(DataSettings(source=str(path), episodes=1)).train
    assert table.inputs == pytest.approx(np.array([[4.851, 2], [3, 2]]))
    assert (
        table.labels.tolist() == ["None", "7"] and "unused sheets in book.xlsx: cover, notes" in table.notes
    )
    path.write_text("no workbook")
    with pytest.raises(ValueError, match="Cannot read"):
        load_source(DataSettings(source=str(path)))
