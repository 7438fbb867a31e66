from pathlib import Path

import numpy as np
import pytest

from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source, read_unlabelled
from avalanche_nice.data.tables import layout, reading

FILES = Path(__file__).with_name("files")
PLAIN = "width,mass,label\n1.5,1200.25,café\n-2,3,None\n"


@pytest.fixture
def write(tmp_path):
    def write_text(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_text


@pytest.fixture
def read(write):
    return lambda text, written_as="utf-8", **settings: reading.read_table(
        write(text, encoding=written_as), DataSettings(source="", **settings)
    )


def load(path, **settings):
    return load_source(DataSettings(source=str(path), **settings))


def query(trained_on, path, **settings):
    like = InputFormat.of(load(trained_on, **settings).train)
    ((_, examples),) = read_unlabelled([path], DataSettings(source=""), like)
    return examples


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
        (PLAIN + "\n4,5,\n", "row 5, column 'label': the value is missing"),
        (
            "on,label\n2024-01-05,a\n2024-01-06,a\n2024-13-01,b\n",
            "row 4, column 'on': '2024-13-01' is not a date",
        ),
        ("on,label\n03/04/2024,a\n", "set data.date_order"),
        (PLAIN + "4,heavy,dog\n", "row 4, column 'mass': 'heavy' is not a finite number"),
        (PLAIN + "4,1e99,dog\n", "row 4, column 'mass'"),
        (PLAIN + "4,5,6,dog\n", "row 4 has a value in a column without a name"),
        ('a,label\n"1,234",x\n"2,500",y\n', "'1,234' may be a fraction or thousands"),
        ("a;label\n1.234;x\n2.500;y\n", "set data.decimal"),
        ("a\tlabel\n373\tx\n2.500\ty\n", "'2.500' may be a fraction or thousands"),
        ("class,age,survived\n" + "1,30,0\n3,22,1\n" * 2, "'class', 'survived'"),
        ("category,age,bought\na,30,yes\nb,22,no\n", "'category', 'bought'"),
        ("x,y,cluster\n1,2,0\n3,4,1\n", "set data.label_column"),
        ("n,label\n" + "".join(f"{row},{row // 10}\n" for row in range(20)), "'n' counts the rows"),
        ("a,b,c\n1,2,0\n3,4,1\n", "set data.label_column"),
        ("a,label,target\n1,2,0\n3,4,1\n", "'label', 'target'"),
        ("1,2,cat\n3,4,dog\n", "header row"),
        ("a,a,label\n1,2,0\n", "column 'a' twice"),
        ("name,a,label\nAnn,1,0\nBo,2,1\nCy,3,0\n", "data.ignore_columns"),
        ("a,label\n", "no rows"),
        ("", "it is empty"),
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


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ((FILES / "axes.csv").read_text(), "activity"),
        ("lat,y,kind\n1,2.5,a\n3,4.5,b\n", "kind"),
        ("size,kind\n1,great tit\n2,blue tit\n", "kind"),
        ("topic,note\n" + "a,my card\nb,the loan\na,my pin\nb,the loan\n", "topic"),
        ("category,note\n" + "a,my card\nb,the loan\na,my pin\nb,the loan\n", "category"),
        ("x1,x2,y\n1,2,0\n3,4,1\n", "y"),
        ("x,y\n1,0\n3,1\n", "y"),
        ("label,p1,p2\n" + "1,0,0\n2,0,1\n" * 2, "label"),
        ("colour,size,class\n" + "red,1,a\nblue,2,b\n" * 2, "class"),
    ],
)
def test_the_label_is_the_column_that_the_user_meant(read, text, label):
    assert read(text).conventions.label_column == label


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("sample_id", [5, 900, 31] * 10),
        ("PassengerId", [f"P{row}" for row in range(30)]),
        ("nr", range(30)),
        ("nr", range(300, 0, -10)),
        ("specimen", np.random.default_rng(0).permutation(40)[:30] + 20240000001),
    ],
)
@pytest.mark.parametrize("repeats", [1, 4])
def test_a_row_counter_is_no_feature(read, name, numbers, repeats):
    table = read(
        f"{name},a,label\n" + "".join(f"{n},0.5,{row // 10}\n" * repeats for row, n in enumerate(numbers))
    )
    assert ([*table.columns], table.notes) == (["a"], (f"unused columns in table.csv: {name}",))


def test_a_sorted_measurement_is_no_row_counter(read):
    table = read("humid,heat index,label\n" + "".join(f"{row**2},1,{row // 10}\n" for row in range(30)))
    assert [*table.columns] == ["humid", "heat index"]


@pytest.mark.parametrize("name", ["german-query-1.txt", "german-query-2.txt"])
def test_an_ambiguous_file_follows_the_training_file(name):
    assert query(FILES / "german.txt", FILES / name).inputs[:, 0].tolist() == [4850, 2540]


def test_a_decimal_mark_is_found_beyond_the_first_rows(read):
    table = read("a\tb\tlabel\n" + "373\t20\tx\n" * 300 + "1.207\t20,5\ty\n")
    assert table.inputs[-1].tolist() == [1207, 20.5]


@pytest.mark.parametrize("text", ["a,b,label\n310.000,2.000,Krähe\n", "a;b;label\n310.000;2.0;Krähe\n"])
def test_the_options_of_the_training_file_do_not_misread_the_test_file(write, text):
    german = write("a;b;label\n1.200;2,5;Krähe\n", "german.csv", "cp1252")
    source = load(german, test=str(write(text)), decimal=",", encoding="cp1252", separator=";")
    assert [part.inputs.tolist() for part in source.parts] == [[[1200, 2.5]], [[310, 2]]]
    assert [part.labels.tolist() for part in source.parts] == [["Krähe"], ["Krähe"]]


@pytest.mark.parametrize(
    ("first", "later"), [(PLAIN, "width;mass\n1,234;3\n"), ("a,label\n1,x\n", "a\n4.850\n")]
)
def test_an_ambiguous_file_is_refused_where_the_training_file_is_no_guide(write, first, later):
    with pytest.raises(ValueError, match=r"set data\.decimal"):
        query(write(first, "first.csv"), write(later))


def test_a_file_of_one_column_is_predicted_or_lacks_a_named_column(write):
    first = write("w;label\n1,5;a\n2;b\n", "first.csv")
    assert query(first, write("W\n3,5\n4,25\n")).inputs.tolist() == [[3.5], [4.25]]
    with pytest.raises(ValueError, match="no column 'mass'"):
        query(write(PLAIN, "first.csv"), write("width\n3\n"))


def test_a_later_file_is_read_by_the_first_ones_column_names_and_categories(write):
    first = write("size,sex,label\n1,M,a\n2,f,a\n3,m.,b\n", "first.csv")
    assert load(first).train.inputs[:, :4].tolist() == [[1, 0, 1, 0], [2, 1, 0, 0], [3, 0, 1, 0]]
    later = query(first, write("label,sex,note,size\nc,m,7,9\nc,other,7,8\n"))
    assert later.inputs.tolist() == [[9, 0, 1, *[0] * 10], [8, *[0] * 12]]
    assert later.notes == ("new categories of 'sex' in table.csv, read as none of the known ones: other",)


def test_categories_of_later_episodes_take_spare_inputs_and_move_nothing(write):
    early = "place,label\n" + "wood,a\nyard,b\n" * 3
    alone = load(write(early), episodes=[["a", "b"]]).train
    whole = load(write(early + "sea,c\nalps,d\n"), episodes=[["a", "b"], ["c"], ["d"]]).train
    assert np.array_equal(whole.inputs[:6], alone.inputs)
    assert whole.columns["place"][:4] == ["wood", "yard", "sea", "alps"]
    assert whole.inputs[6:].argmax(1).tolist() == [2, 3]


def test_the_work_on_a_header_is_linear_in_its_width(write, monkeypatch):
    calls, key = [], layout._key
    monkeypatch.setattr(layout, "_key", lambda name: calls.append(name) or key(name))
    header, row = ",".join(f"f{at}" for at in range(500)), ",".join(["0.5"] * 500)
    query(write(f"{header},label\n{row},a\n", "first.csv"), write(f"{header}\n{row}\n"))
    assert len(calls) < 20 * 500


def test_a_table_past_the_memory_limit_stays_on_disk(read, monkeypatch):
    monkeypatch.setattr(reading, "_CELLS_PER_CHUNK", 100)
    text = "a,b,label\n" + "".join(f"{row / 2},{-row / 2},{row % 3}\n" for row in range(500))
    table = read(text, memory_limit_mb=0.001)
    assert isinstance(table.inputs, np.memmap)
    assert table.inputs.tolist() == [[row / 2, -row / 2] for row in range(500)]
    with pytest.raises(ValueError, match="row 502, column 'b'"):
        read(text + "1,x,0\n")
