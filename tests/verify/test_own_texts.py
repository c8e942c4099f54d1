"""Text files for `--inputs` and `--calibration`, as people type them and as spreadsheets save them."""

import csv
import random
from pathlib import Path

import pytest

from blockc import InputError
from blockc.verify.own_inputs import _texts_by_line


def texts(content, name="own.tsv", takes_pairs=True):
    Path(name).write_bytes(content.encode())
    return list(_texts_by_line(Path(name), takes_pairs).values())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\tthe cat\na\t\n", [["", "the cat"], ["a", ""]]),
        ('\ufeff"say ""a"", b"\t"two\nlines"\r\n\r\n', [['say "a", b', "two\nlines"]]),
        ("a\t\t\nb\t\t\n", ["a", "b"]),
        ('a 5" nail\tb', [['a 5" nail', "b"]]),
    ],
)
def test_a_tsv_reads_as_a_spreadsheet_shows_it(content, expected):
    assert texts(content) == expected


def test_whatever_the_csv_module_writes_reads_back():
    draw = random.Random(0)
    pairs = [["".join(["a", *draw.choices('"\t\n ,é\\', k=3), "z"]) for _ in range(2)] for _ in range(200)]
    with Path("own.tsv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, csv.excel_tab).writerows(pairs)
    assert list(_texts_by_line(Path("own.tsv"), True).values()) == pairs


def test_quotation_marks_are_text_in_a_txt_and_ambiguous_in_a_tsv():
    assert texts('"Hi," she said', "own.txt", False) == ['"Hi," she said']
    with pytest.raises(InputError, match=r"line 2 of own\.tsv cannot be read as a spreadsheet's"):
        texts('a\n"Hi," she said')


def test_a_third_column_is_refused():
    with pytest.raises(InputError, match=r"line 1 of own\.tsv has 3 columns"):
        texts("a\tb\t0.5")
