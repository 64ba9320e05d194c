"""Refuses SQL that ByteHouse would not run, and rewrites its own words as ClickHouse's."""

import re
from itertools import pairwise

from migration_assets.clickhouse.sql.text import first_brackets, split_list, tokens, unquote

BITMAP_STATE = "AggregateFunction(groupBitmap, UInt64)"

_MISSING_TYPES = re.compile(
    r"\b(Variant|Dynamic|BFloat16|Time64|LineString|MultiLineString|JSON|QBit|U?Int512)\b"
)
_TAKES_A_TYPE = ("CAST", "reinterpret", "defaultValueOfTypeName", "CnchS3")
# ByteHouse has these, though ClickHouse 21.8 did not.
ADDED_FUNCTIONS = {"toDate32", "left", "xxh3"}
_MISSING_FUNCTIONS = {"s3", "serverUUID", "remote", "url", "file"}
_SYSTEM_TABLES = {"databases", "functions", "mutations", "settings", "numbers", "one"}
_FORMATS = {"Parquet", "JSONEachRow", "CSV", "TSV", "RowBinary", "Native"}
_CODECS = {"none", "auto", "gzip", "zstd", "lz4", "snappy", "bzip2", "xz", "brotli"}
# These come back as text that ByteHouse's Parquet reader does not decode.
_UNDECODED = re.compile(r"\b(UUID|IPv6)\b")


class RefusalError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def check_type(text):
    if missing := _MISSING_TYPES.search(re.sub(r"'(?:[^'\\]|\\.)*'", "", text)):
        raise RefusalError(50, f"Unknown data type family: {missing[0]}")


class Dialect:
    def __init__(self, newer_functions, system_tables):
        """`system_tables` maps a name to a function that returns a subquery."""
        self.missing_functions = (set(newer_functions) - ADDED_FUNCTIONS) | _MISSING_FUNCTIONS
        self.system_tables = system_tables
        # Tests put other names here, to make a tenant that computes something else.
        self.renamed_functions = {"arrayToBitmap": "bitmapBuild"}

    def translate(self, sql, keys=()):
        """`keys` are the S3 keys among the settings, which outrank arguments."""
        words, edits = tokens(sql), []
        for index, (word, following) in enumerate(pairwise([*words, *words[-1:]])):
            if word.text == "FINAL":
                raise RefusalError(181, "Storage CnchMergeTree doesn't support FINAL")
            if word.name == "system" and following.text == ".":
                table = words[index + 2]
                edits.append((word.start, table.end, self._system_table(table.name)))
            elif word.kind == "word" and following.text == "(":
                edits += self._call(sql, words, index, keys)
        for start, end, text in sorted(edits, reverse=True):
            sql = sql[:start] + text + sql[end:]
        return sql

    def _system_table(self, name):
        if name in self.system_tables:
            return f"({self.system_tables[name]()})"
        if name not in _SYSTEM_TABLES:
            raise RefusalError(60, f"Table system.{name} doesn't exist")
        return f"system.{name}"

    def _call(self, sql, words, index, keys):
        word = words[index]
        if word.text in self.missing_functions:
            raise RefusalError(46, f"Unknown function {word.text}")
        if word.text in self.renamed_functions:
            return [(word.start, word.end, self.renamed_functions[word.text])]
        if word.text not in (*_TAKES_A_TYPE, "version"):
            return []
        close = next(w for w in words[index + 2 :] if w.depth == word.depth)
        if word.text == "version":
            return [(word.start, close.end, "'21.8.7.1'")]
        arguments = split_list(first_brackets(sql[word.start : close.end])[1])
        if word.text == "CnchS3":
            return [(word.start, close.end, s3_call(arguments, keys))]
        check_type(unquote(arguments[-1]) if arguments[-1].startswith("'") else "")
        return []


def s3_call(arguments, keys):
    """From url, structure, format, compression, key and secret."""
    if len(arguments) not in (2, 3, 4, 6):
        raise RefusalError(42, "Table function CnchS3 requires 2, 3, 4 or 6 arguments")
    url, structure, file_format, codec = [*arguments, *("'CSV'", "'auto'")[len(arguments) - 2 :]][
        :4
    ]
    if not unquote(url).startswith(("http://", "https://")):
        raise RefusalError(36, "An s3:// URL refers to ByteHouse's own store")
    if not all(len(tokens(column)) > 1 for column in split_list(unquote(structure))):
        raise RefusalError(62, "Syntax error in the structure, which is the second argument")
    if unquote(file_format) not in _FORMATS:
        raise RefusalError(73, "Unknown format")
    if unquote(codec) not in _CODECS:
        raise RefusalError(48, "Unknown compression method")
    check_type(unquote(structure))
    if unquote(file_format) == "Parquet" and _UNDECODED.search(unquote(structure)):
        raise RefusalError(70, "Cannot convert a FixedString column of a Parquet file")
    return f"s3({', '.join([url, *(keys or arguments[4:]), file_format, structure, codec])})"
