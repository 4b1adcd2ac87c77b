"""One table, in the terminal and as Markdown."""

import io

from rich.console import Console

from tilewright.commands.table import Table, escaped, markdown_rows

TIMES = {"first shape": 1234.56, "second shape": None, "third shape": 0.0}


def table_of(names):
    table = Table(names)
    table.text("shape", str)
    table.figure("us", TIMES.get, ".1f", missing="failed")
    table.figure("never measured", lambda name: None)
    table.allow_break()
    table.figure("letters", len)
    return table


def printed(table, width):
    console = Console(width=width, file=io.StringIO())
    table.print(console)
    return [line.split() for line in console.file.getvalue().splitlines() if any(map(str.isalnum, line))]


def test_a_missing_value_differs_from_zero_and_an_empty_column_is_left_out():
    assert table_of(TIMES).markdown().splitlines() == [
        "| shape | us | letters |",
        "|---|--:|--:|",
        "| first shape | 1234.6 | 11 |",
        "| second shape | failed | 12 |",
        "| third shape | 0.0 | 11 |",
    ]


def test_a_narrow_terminal_gets_parts_that_repeat_the_first_column():
    table = table_of(["first shape"])
    assert printed(table, 80) == [["shape", "us", "letters"], ["first", "shape", "1234.6", "11"]]
    parts = [["shape", "us"], ["first", "shape", "1234.6"], ["shape", "letters"], ["first", "shape", "11"]]
    assert printed(table, 24) == parts


def test_a_table_of_nothing_prints_nothing():
    assert printed(table_of([]), 80) == []


def test_markdown_reads_back_as_it_was_written():
    rows = [{"Card": escaped("a|b"), "Speedup": "1.50"}, {"Card": "c", "Note": "slow"}]
    text = Table.of_rows(rows).markdown()
    assert text.splitlines()[1] == "|---|--:|---|"
    assert markdown_rows(text) == [{"Speedup": "", "Note": ""} | row for row in rows]
