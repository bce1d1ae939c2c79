import math

import pytest
from support.packs import elements, picture

import tfspeed
from tfspeed.records.options import Options
from tfspeed.records.sources.source import Row
from tfspeed.records.sources.table import table

CLEAN = "name,weight,count\nAna,1.5,3\nBjörk,1234.25,-4\n"
ROWS = [{"name": "Ana", "weight": 1.5, "count": 3}, {"name": "Björk", "weight": 1234.25, "count": -4}]


@pytest.fixture
def read(tmp_path):
    """A table's types, rows and notes."""

    def read(text, stored_as="utf-8", **options):
        (tmp_path / "table.CSV").write_bytes(text.encode(stored_as))
        source = table(tmp_path / "table.CSV", Options(**options))
        rows = list(source.splits["train"].rows(0))
        assert len(rows) == source.splits["train"].length
        notes = [*source.notes, *(row for row in rows if not isinstance(row, Row))]
        values = [row.values for row in rows if isinstance(row, Row)]
        return [field.dtype for field in source.fields], values, [(note.code, note.name) for note in notes]

    return read


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        (CLEAN, []),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
        (CLEAN.replace("\n", "\r").rstrip(), []),
        (CLEAN.replace(",", "\t"), []),
        (CLEAN.replace(",", " , "), []),
        (CLEAN.replace("\n", ",,\n\n,,,,\n"), []),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","), []),
        ("name;weight;count\nAna;1,5;3\nBjörk;1.234,25;\u22124\n", []),
        (CLEAN.replace("1234.25", '"1,234.25"'), []),
        ("".join(f",{line}\n" for line in CLEAN.splitlines()), []),
        ("Weights\n\n" + CLEAN, [("title", "line 1")]),
        ("Weights,,\nExported,2024,\n" + CLEAN, [("title", "line 1"), ("title", "line 2")]),
        ("Weights, by name\n" + CLEAN.replace(",", ";"), [("title", "line 1")]),
        (CLEAN.replace("Björk", "name,weight,count\nBjörk"), [("repeated-header", "line 3")]),
        (CLEAN.replace("Ana", ",kg,\nAna"), [("units", "line 2")]),
        (CLEAN + "Total,1235.75,-1\nSource: our scales\n", [("footer", "line 4"), ("footer", "line 5")]),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text, notes):
    assert read(text) == (["string", "float32", "int64"], ROWS, notes)


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        ("1700000000.125 2", "float64", [1700000000.125, 2]),
        ("1e-60 2", "float64", [1e-60, 2]),
        ("01234 56789", "string", ["01234", "56789"]),
        ("9007199254740993 1", "int64", [9007199254740993, 1]),
        ("99999999999999999999 1", "string", ["99999999999999999999", "1"]),
        ("16777217 NA", "float64", [16777217, math.nan]),
        ("#DIV/0! 2", "float32", [math.nan, 2]),
        ("TRUE false", "bool", [True, False]),
        ("NA DE", "string", ["NA", "DE"]),
        ("1.234 5.678", "float32", [1.234, 5.678]),
    ],
)
def test_a_column_gets_a_type_that_loses_nothing(read, cells, dtype, values):
    types, rows, _ = read("n,value\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
    assert (types[1], [row["value"] for row in rows]) == (dtype, values)


def test_what_changes_a_type_is_noted(read):
    notes = read("a,b\n1,1\n2,\nthree,3\n4,4\n")[2]
    assert notes == [("numbers-as-text", "column a"), ("missing-values", "column b")]


@pytest.mark.parametrize(
    ("text", "message", "options", "rows"),
    [
        ("a;b\nx;1.234\n", "line 2: '1.234' in b could be 1.234 or 1234", {"decimal": ","}, [("x", 1234)]),
        ('a,b\nx,"1,234"\n', "--decimal", {"decimal": "."}, [("x", 1234)]),
        ("x,1\ny,2\n", "looks like data", {"columns": ("a", "b")}, [("x", 1), ("y", 2)]),
        ("x,NA\ny,2\n", "looks like data", {"columns": ("a", "b")}, [("x", math.nan), ("y", 2)]),
        ("1.png,x\n2.png,y\n", "looks like data", {"columns": ("a", "b")}, [("1.png", "x"), ("2.png", "y")]),
        ("a,2024\nx,1\n", "--header 1", {"header": 1}, [("x", 1)]),
        ("By,me\na,b\nx,1\ny,2\n", "--header 1 or --header 2", {"header": 2}, [("x", 1), ("y", 2)]),
    ],
)
def test_an_ambiguous_table_is_refused_until_an_option_settles_it(read, text, message, options, rows):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert [tuple(row.values()) for row in read(text, **options)[1]] == rows


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_has_to_be_named(read, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read(CLEAN, encoding)
    assert read(CLEAN, encoding, encoding=encoding)[1] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("a,b\n", "a header and no rows"),
        ("a,a\n1,2\n", "2 columns are called 'a'"),
        (CLEAN + "Li, Wei,2.5,1\n", "line 4: '1' lies outside"),
        (CLEAN + '"Li,2.5,1\nMo,1,1\n', "line 4: a quote is not closed"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_table_comes_back_as_inputs_and_label(tmp_path):
    (tmp_path / "table.csv").write_text(CLEAN, encoding="utf-8")
    tfspeed.pack(tmp_path / "table.csv", tmp_path / "pack", label="NAME", shuffle=False)
    assert elements(tmp_path / "pack") == [
        ({"weight": 1.5, "count": 3}, 0),
        ({"weight": 1234.25, "count": -4}, 1),
    ]
    assert tfspeed.load(tmp_path / "pack").class_names == ["Ana", "Björk"]


@pytest.mark.parametrize(
    ("name", "is_mask"),
    [("Label", True), ("segmentationMap", True), ("annotation_path", True), ("masked_image", False)],
)
def test_a_column_of_masks_is_known_by_its_name(tmp_path, name, is_mask):
    picture(tmp_path / "a.png", 1, mode="P")
    (tmp_path / "list.csv").write_text(f"image,{name}\na.png,a.png\n")
    fields = table(tmp_path / "list.csv", Options()).fields
    assert [field.is_mask for field in fields] == [False, is_mask]
