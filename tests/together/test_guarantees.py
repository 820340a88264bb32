"""The manual's page on when the result is exact is true, row by row."""

import pytest
from guarantees import CASES, PAGE, page, row


def rows_on_the_page():
    sections = [part.splitlines() for part in PAGE.read_text(encoding="utf-8").split("\n## ")[1:]]
    return [(title, line) for title, *lines in sections for line in [each for each in lines if "| " in each][2:]]


@pytest.mark.parametrize("name", CASES)
def test_the_row_is_what_happens(name):
    assert row(name) in rows_on_the_page()


def test_the_page_holds_nothing_else():
    rows = rows_on_the_page()
    assert len(rows) == len(CASES) and PAGE.read_text(encoding="utf-8") == page(rows)
