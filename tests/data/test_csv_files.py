import numpy as np
import pytest

from avalanche_nice.data import tables
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.tables import read_table

PLAIN = "width,mass,label\n1.5,1200.25,café\n-2,3,None\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, columns=None, written_as="utf-8", **settings):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(written_as))
        return read_table(path, DataSettings(source="", **settings), columns)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace("\n", ",,\n"),
        PLAIN.replace("\n", "\n\n,,\n"),
        PLAIN.replace("\n", "\n  \n"),
        PLAIN.replace("1200", '"1,200').replace(".25", '.25"'),
        PLAIN.replace("label", "species"),
        PLAIN.replace("é", "e\u0301"),
        "Measurements\nExported on Monday,,\n\n" + PLAIN,
        "sep=;\nwidth;mass;label\n1,5;1.200,25;café\n\N{MINUS SIGN}2;3;None\n",
        " Class ,width,mass\ncafé,1.5,1200.25\nNone,-2,3",
        ",width,mass,label\n0,1.5,1200.25,café\n1,-2,3,None\n",
        "ID,width,mass,label\n7,1.5,1.20025e3,café\n8,-2,3,None\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    table = read(text)
    assert table.inputs.tolist() == [[1.5, 1200.25], [-2, 3]]
    assert table.labels.tolist() == ["café", "None"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "\n4,,dog\n", "row 5, column 'mass': the value is missing"),
        (PLAIN + "4,5,\n", "row 4, column 'label': the value is missing"),
        (PLAIN + "4,n/a,dog\n", "row 4, column 'mass': 'n/a' is not a finite number"),
        (PLAIN + "4,1e99,dog\n", "row 4, column 'mass'"),
        (PLAIN + "4,5,6,dog\n", "row 4 has a value in a column without a name"),
        ('a,label\n"1,234",x\n"2,500",y\n', "'1,234' may be a fraction or thousands"),
        ("a;label\n1.234;x\n2.500;y\n", "set data.decimal"),
        ("a,b,c\n1,2,0\n3,4,1\n", "set data.label_column"),
        ("a,label,target\n1,2,0\n3,4,1\n", "'label', 'target'"),
        ("1,2,cat\n3,4,dog\n", "header row"),
        ("a,a,label\n1,2,0\n", "column 'a' twice"),
        ("name,a,label\nAnn,1,0\nBo,2,1\nCy,3,0\n", "data.ignore_columns"),
        ("a,label\n", "no rows"),
        ("", "no columns"),
    ],
)
def test_a_bad_or_ambiguous_table_names_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_options_settle_what_is_ambiguous(read):
    table = read("a;b;c\n1.234;x;0\n2.500;y;1\n", decimal=",", label_column="c", ignore_columns=["b"])
    assert (table.inputs.tolist(), table.labels.tolist()) == ([[1234], [2500]], ["0", "1"])
    with pytest.raises(ValueError, match=r"set data\.encoding"):
        read(PLAIN, written_as="cp1252")
    assert read(PLAIN, written_as="cp1252", encoding="cp1252").labels[0] == "café"


def test_a_later_file_is_read_by_the_first_ones_column_names_and_categories(read):
    first = read("size,colour,label\n1,red,a\n2,blue,b\n3,Red.,a\n")
    assert first.inputs.tolist() == [[1, 0, 1], [2, 1, 0], [3, 0, 1]]
    assert read("label,colour,note,size\nc,red,7,9\n", first.columns).inputs.tolist() == [[9, 0, 1]]
    with pytest.raises(ValueError, match="row 2, column 'colour': 'green'"):
        read("size,colour,label\n1,green,a\n", first.columns)
    with pytest.raises(ValueError, match="no column 'size'"):
        read("colour,label\nred,a\n", first.columns)


def test_a_table_past_the_memory_limit_stays_on_disk(read, monkeypatch):
    monkeypatch.setattr(tables, "_CELLS_PER_CHUNK", 100)
    text = "a,b,label\n" + "".join(f"{row},{-row},{row % 3}\n" for row in range(500))
    table = read(text, memory_limit_mb=0.001)
    assert isinstance(table.inputs, np.memmap)
    assert table.inputs.tolist() == [[row, -row] for row in range(500)]
    with pytest.raises(ValueError, match="row 502, column 'b'"):
        read(text + "1,x,0\n")
