"""Reads the rows of CSV, TSV and Excel files. Their header may have a title or blank lines above it."""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from maxdeck.engine.data.chat.fields import nested, normalized
from maxdeck.engine.data.chat.pretokenized import TOKEN_FIELD
from maxdeck.engine.data.readers.documents import MAX_ROW_BYTES, NOT_DECODED, content_of, pick_field, too_large
from maxdeck.engine.data.readers.spool import FileSpan, check_expansion
from maxdeck.engine.errors import InputError, first_line, short_list
from maxdeck.engine.notices import notice

Cells = tuple[int, list[str]]  # With the number of the line on which the row begins.
MAX_LINES_ABOVE_HEADER = 30
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def csv_rows(span: FileSpan, field: str | None, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Yields each row with its line number. The header is the first line with the most `known` names."""
    first_lines = [*itertools.islice(_lines(span), MAX_LINES_ABOVE_HEADER + 1)]
    usual = "\t" if ".tsv" in span.path.name.lower() else ","
    dialects = [_dialect(line, usual) for line in first_lines]
    headers = [_split(line, dialect) for line, dialect in zip(first_lines, dialects, strict=True)]
    if (index := _header_index(headers, known)) is None:
        return iter(())
    return _named_rows(span, _csv_cells(span, index, dialects[index]), field, headers[:index])


def excel_rows(span: FileSpan, field: str | None, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Yields the rows of the one sheet that has `known` columns. A formula gives the value saved with it."""
    try:
        sheets = _excel_sheets(span)
        heads = {x.title: [*itertools.islice(_sheet_cells(x), MAX_LINES_ABOVE_HEADER + 1)] for x in sheets}
        filled = [sheet for sheet in sheets if any(any(cells) for _, cells in heads[sheet.title])]
        fitting = [x for x in filled if any(_count_known(cells, known) for _, cells in heads[x.title])] or filled[:1]
        if len(fitting) > 1:
            names = short_list(sheet.title for sheet in fitting)
            raise InputError(f"{span.path} has rows on the sheets {names}. Save each data set in a file of its own.")
        for sheet in fitting:
            above = [cells for _, cells in heads[sheet.title]]
            index = _header_index(above, known) or 0
            yield from _named_rows(span, itertools.islice(_sheet_cells(sheet), index, None), field, above[:index])
    except InputError:
        raise
    except Exception as error:  # A damaged workbook fails under many types.
        raise InputError(f"{span.path} is not a readable Excel file ({first_line(error)}). Save it again.") from error


def _count_known(cells: Sequence[str], known: Collection[str]) -> int:
    return len({normalized(cell) for cell in cells if len(cell) < 200} & {*known})


def _header_index(rows: Sequence[Sequence[str]], known: Collection[str]) -> int | None:
    filled = [index for index, cells in enumerate(rows) if any(cell.strip() for cell in cells)]
    return max(filled, key=lambda index: _count_known(rows[index], known), default=None)


def _named_rows(
    span: FileSpan, rows: Iterable[Cells], field: str | None, above: Sequence[Sequence[str]]
) -> Iterator[tuple[int, Any]]:
    """Yields each row's `field`, or all its cells by name without one. A bad row is its ValueError."""
    rows = (row for row in rows if any(cell.strip() for cell in row[1]))
    header_line, header = next(rows)
    if any(cell.strip() for cells in above for cell in cells):
        notice(f"{span.path} names its columns on line {header_line}. The lines above it are not read.")
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    while len(names) > 1 and not header[len(names) - 1].strip():
        names.pop()
    try:
        if repeated := [name for name, count in Counter(map(normalized, names)).items() if count > 1]:
            raise ValueError(f"two columns are named {repeated[0]}. Rename or remove one")
        field = field and pick_field(field, names)
    except ValueError as error:
        raise InputError(f"{span.path}, in its header on line {header_line}: {error}.") from error
    for line, cells in rows:
        if cells == header:  # Files that were joined repeat it.
            continue
        row: dict[str, Any] = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
        if TOKEN_FIELD in row:
            row[TOKEN_FIELD] = nested(row[TOKEN_FIELD])
        if any(cell.strip() for cell in cells[len(names) :]):
            yield line, ValueError(f"it has {len(cells)} cells, and the header {len(names)}. Put its text in quotes")
        elif any(map(_UNDECODED.search, cells)):
            yield line, ValueError(NOT_DECODED)
        elif field == TOKEN_FIELD and isinstance(row[TOKEN_FIELD], str):
            yield line, ValueError("expected a list of token ids, such as [1, 2, 3]")
        else:
            yield line, content_of(row, field)


def _dialect(header: str, usual: str) -> dict[str, Any]:
    """Detects a header's delimiter, which is a semicolon in some locales. A single column gets the `usual` one."""
    sniffer = csv.Sniffer()
    sniffer.preferred = [*"\t;|,"]  # A name is likelier to hold a comma than any of the others.
    with suppress(csv.Error):
        found = sniffer.sniff(header[:1000].strip("\r\n"), "".join(sniffer.preferred))
        return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
    return {"delimiter": usual}


def _split(line: str, dialect: dict[str, Any]) -> list[str]:
    return next(csv.reader([line[:100_000].replace("\0", " ")], **dialect), [])


def _csv_cells(span: FileSpan, skipped: int, dialect: dict[str, Any]) -> Iterator[Cells]:
    csv.field_size_limit(MAX_ROW_BYTES)
    is_quoted = dialect["delimiter"] != "\t" or _is_quoted_tsv(span, skipped)
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(itertools.islice(_lines(span), skipped, None), strict=True, quoting=quoting, **dialect)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, [cell.replace("\r\n", "\n") for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{span.path}, line {line}") from error
        raise InputError(f'{span.path}, line {line}: a quote is not closed. Within quotes, write one as "".') from error


def _is_quoted_tsv(span: FileSpan, skipped: int) -> bool:
    """Returns whether a TSV file uses quoting. Many writers do not, and then a quote is part of the text."""
    try:
        rows = csv.reader(itertools.islice(_lines(span), skipped, None), delimiter="\t", strict=True)
        return len({len(row) for row in rows if any(row)}) < 2
    except csv.Error:
        return False


def _lines(span: FileSpan) -> Iterator[str]:
    file = io.TextIOWrapper(span.as_file(), "utf-8", "surrogateescape", newline="")
    number = 0
    while line := file.readline(MAX_ROW_BYTES + 1):
        number += 1
        if len(line) > MAX_ROW_BYTES:
            raise too_large(f"{span.path}, line {number}")
        yield line.removeprefix("\ufeff")  # Joined files may have a byte-order mark at the start of any line.


def _excel_sheets(span: FileSpan) -> list[Any]:
    from openpyxl import load_workbook

    check_expansion(span, sum(member.file_size for member in zipfile.ZipFile(span.as_file()).infolist()))
    with warnings.catch_warnings(action="ignore"):  # They are about styles.
        workbook = load_workbook(span.as_file(), read_only=True, data_only=True)
    return [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def _sheet_cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some writers state too small a range, which would cut the rows off.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [_cell_text(cell) for cell in cells]


def _cell_text(cell: Any) -> str:
    """Returns a cell's text as a CSV file would hold it."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) in (int, float):
        return f"{value * 100:.15g}%" if "%" in (cell.number_format or "") else f"{value:.15g}"
    return unescape(value).replace("\r\n", "\n") if isinstance(value, str) else str(value).lower()
