"""Every ClickHouse type with its awkward values, and random nestings of them."""

from dataclasses import dataclass

from migration_assets.clickhouse.sql.quoting import literal


@dataclass(frozen=True)
class TypeCase:
    type: str
    values: list[str]
    """SQL expressions of exactly that type. No two are equal."""
    native_only: bool = False
    """Parquet and JSONEachRow refuse it."""

    def __str__(self):
        return self.type

    def select(self):
        """One row of `id` and `value` for each value."""
        rows = (f"SELECT toUInt32({i}) AS id, {v} AS value" for i, v in enumerate(self.values))
        return " UNION ALL ".join(rows)


def case(data_type, *values, native_only=False):
    return TypeCase(
        data_type, [f"CAST({value}, {literal(data_type)})" for value in values], native_only
    )


def texts(data_type, *values, native_only=False):
    return case(data_type, *map(literal, values), native_only=native_only)


def counts(data_type, integer, *numbers):
    return case(
        data_type, *(f"reinterpret(to{integer}('{n}'), {literal(data_type)})" for n in numbers)
    )


def states(function, argument_types, *inputs):
    """Each input is the aggregated arguments and the `numbers()` that they range over."""
    name, bracket, parameters = function.partition("(")
    call = f"{name}State{bracket}{parameters}"
    values = (f"(SELECT {call}({arguments}) FROM numbers({rows}))" for arguments, rows in inputs)
    return case(f"AggregateFunction({function}, {argument_types})", *values)


def _integers():
    for bits in (8, 16, 32, 64, 128, 256, 512):
        half = 2 ** (bits - 1)
        yield texts(f"Int{bits}", *map(str, (0, -2, 1, -half, half - 1)))
        yield texts(f"UInt{bits}", *map(str, (0, 1, half, 2 * half - 1)))


def _floats(bits, *patterns):
    values = (f"reinterpretAsFloat{bits}(toUInt{bits}({pattern}))" for pattern in patterns)
    return case(f"Float{bits}", "0", "-0.0", "0.1", "1 / 3", "inf", "-inf", "nan", *values)


def _dynamic(*values):
    return [f"CAST({value}, 'Dynamic')" for value in values]


# The same wall-clock time in Berlin, an hour apart.
_DST = (1761438600, 1761442200)
_YEAR_0, _YEAR_1900, _YEAR_2300, _YEAR_10000 = -62167219200, -2208988800, 10413792000, 253402300800
_AWKWARD_ENUM = r"Enum8('' = -128, 'it\'s, (a) = 1' = -3, '$value' = 0, '\\' = 1, '4' = 2, 'é' = 4)"

SCALAR_CASES = [
    *_integers(),
    case("Bool", "false", "true"),
    # Least denormal, greatest finite, a NaN with a sign and a payload, and one hard to parse.
    _floats(32, 1, 0x7F7FFFFF, 0xFFC00001, 0x4B7FFFFF),
    _floats(64, 1, 0x7FEFFFFFFFFFFFFF, 0xFFF8000000000001, 0x000FFFFFFFFFFFFF, 0x44B52D02C7E14AF6),
    case("BFloat16", "0", "-0.0", "1.5", "3e38", "1e-39", "inf", "nan"),
    counts("Decimal(5, 2)", "Int32", 0, -1, 99999, 12345678),
    counts("Decimal(9, 9)", "Int32", 0, 1, 1 - 10**9),
    counts("Decimal(18, 4)", "Int64", 0, -1, 10**18 - 1),
    counts("Decimal(38, 10)", "Int128", 0, -1, 10**38 - 1, 1 - 10**38),
    counts("Decimal(76, 20)", "Int256", 0, -1, 10**76 - 1, 1 - 10**76),
    texts("Decimal(153, 3)", "0", "-0.001", "9" * 150 + ".999"),
    case(
        "String",
        *map(literal, ("", "NULL", "\\N", "0", "a", "a\0", "\0", "\"'\\/\n\t", "é😀\u2028", "{}")),
        "unhex('FFFE80C3')",
        "repeat('x', 70000)",
    ),
    case("FixedString(3)", "''", "'a'", r"'\0a'", "'abc'", "unhex('FF00E2')"),
    counts("Date", "UInt16", 0, 19782, 65535),
    case(
        "Date32",
        *(f"toDate32(0) + {day}" for day in (0, -1, 19782, -25567, 120529, -719528, 2932896)),
    ),
    counts("DateTime", "UInt32", 0, 1, *_DST, 2**32 - 1),
    counts("DateTime('Europe/Berlin')", "UInt32", 0, *_DST, 2**32 - 1),
    counts("DateTime64(0)", "Int64", 0, -1, *_DST, _YEAR_1900, _YEAR_2300 - 1),
    counts("DateTime64(3, 'Europe/Berlin')", "Int64", 0, -1, -1500, *(t * 1000 for t in _DST)),
    counts("DateTime64(4)", "Int64", 1, -1, _YEAR_1900 * 10**4 + 1, _YEAR_2300 * 10**4 - 1),
    counts("DateTime64(6, 'UTC')", "Int64", -1, _YEAR_0 * 10**6, _YEAR_10000 * 10**6 - 1),
    counts("DateTime64(7)", "Int64", 0, -1, _YEAR_2300 * 10**7 - 1),
    counts("DateTime64(9, 'Asia/Kolkata')", "Int64", 0, -1, _YEAR_1900 * 10**9, 2**63 - 1),
    texts("Time", "00:00:00", "-00:00:01", "999:59:59", "-999:59:59"),
    texts("Time64(6)", "00:00:00", "-00:00:00.000001", "999:59:59.999999"),
    case("IntervalDay", "0", "-1", "9223372036854775807"),
    texts(
        "UUID",
        "00000000-0000-0000-0000-000000000000",
        "10000000-0000-0000-0000-000000000005",
        "20000000-0000-0000-f000-000000000000",
    ),
    texts("IPv4", "0.0.0.0", "1.2.3.4", "255.255.255.255"),
    texts("IPv6", "::", "2001:db8::1", "::ffff:1.2.3.4", "::1.2.3.4"),
    case(_AWKWARD_ENUM, "-128", "-3", "0", "1", "2", "4"),
    texts("Enum16('low' = -32768, 'high' = 32767)", "low", "high"),
]

_POINTS = "[(0., 0.), (1.5, -0.), (nan, 2.)]"
_VARIANT = "Variant(Array(UInt8), DateTime, Int64, String, UInt8)"

COMPOSITE_CASES = [
    case("Nullable(String)", "NULL", "''", "'NULL'", r"'\\N'", "'null'"),
    case("Nullable(Int32)", "NULL", "0", "nullIf(materialize(7), 8)"),
    case("Nullable(Float64)", "NULL", "0", "-0.0", "nan"),
    case("Nullable(Enum8('a' = 1, 'b' = 2))", "NULL", "'a'", "'b'"),
    case("Nullable(Tuple(a Int8, b String))", "NULL", "(0, '')", "(1, 'x')"),
    case("LowCardinality(String)", "''", "'a'"),
    case("LowCardinality(Nullable(String))", "NULL", "''", "'NULL'"),
    case("LowCardinality(Date)", "0", "65535"),
    case("Array(Nullable(UInt8))", "[]", "[0]", "[NULL]", "[0, NULL]", "[NULL, 0]"),
    case("Array(Array(UInt8))", "[]", "[[]]", "[[], []]", "[[1], []]", "[[], [1]]", "[[0]]"),
    case("Array(String)", "[]", "['']", "['ab', 'c']", "['a', 'bc']", "['c', 'ab']"),
    case("Array(LowCardinality(Nullable(String)))", "[]", "[NULL]", "['']"),
    case("Tuple(String, String)", "('ab', 'c')", "('a', 'bc')", "('c', 'ab')"),
    case("Tuple(a Nullable(Int8), A Nullable(Int8))", "(NULL, 1)", "(1, NULL)", "(NULL, NULL)"),
    case("Tuple(`a b` Date, `c.d` UUID, `$value` Int8)", "(1, toUUIDOrZero(''), 1)"),
    case("Tuple()", "tuple()"),
    case("Map(String, UInt8)", "map()", "map('', 0)", "map('a', 1, 'a', 2)", "map('a', 2, 'a', 1)"),
    case("Map(LowCardinality(String), Nullable(Float32))", "map('a', NULL)", "map('a', -0.)"),
    case("Map(Date, Map(Int128, Array(String)))", "map()", "map(1, map(-1, ['x']))"),
    case("Nested(x Int8, y String)", "[]", "[(1, 'a'), (2, '')]", "[(2, 'a'), (1, '')]"),
    case("Point", "(0., 0.)", "(0., -0.)", "(1., 2.)", "(2., 1.)"),
    *(case(data_type, "[]", _POINTS) for data_type in ("Ring", "LineString", "MultiPoint")),
    *(
        case(data_type, "[]", "[[]]", f"[{_POINTS}]")
        for data_type in ("Polygon", "MultiLineString")
    ),
    case("MultiPolygon", "[]", f"[[{_POINTS}], []]", f"[[], [{_POINTS}]]"),
    case(
        "Geometry",
        "NULL",
        "CAST((1., 2.), 'Point')",
        *(f"CAST({_POINTS}, '{data_type}')" for data_type in ("Ring", "LineString")),
        native_only=True,
    ),
    case("QBit(Float32, 2)", "[0., 0.]", "[0., -0.]", "[1.5, nan]"),
    case("QBit(BFloat16, 3)", "[1., 2., 3.]", "[3., 2., 1.]"),
    case(
        _VARIANT,
        *("NULL", "toUInt8(1)", "toInt64(1)", "'1'", "''", "'NULL'", "emptyArrayUInt8()", "[1]"),
        *(f"toDateTime({instant})" for instant in _DST),
    ),
    case(
        "Dynamic",
        *("NULL", "toUInt8(1)", "toInt64(1)", "'1'", "''", "[1]", "0.", "-0.", "nan"),
        *(f"toDateTime({instant})" for instant in _DST),
        """CAST('{"b":1,"a":2}', 'JSON')""",
        native_only=True,
    ),
    case("Dynamic(max_types=1)", "NULL", "toUInt8(1)", "'1'", "[1]", native_only=True),
    case(
        "Array(Dynamic)",
        *("[]", *(f"[{value}]" for value in _dynamic("NULL", "1", "'1'"))),
        native_only=True,
    ),
    texts(
        "JSON",
        *("{}", '{"a":1}', '{"a":"1"}', '{"a":1.5}', '{"b":1}', '{"a":{"b":1}}', '{"a":[1,null]}'),
        *('{"a":[{"y":1,"x":"/"}]}', '{"a":true}', '{"a":18446744073709551615}'),
        native_only=True,
    ),
    texts(
        "JSON(max_dynamic_paths=1, `a.b` UInt32, t DateTime, SKIP c, SKIP REGEXP 'x,(y)')",
        *('{"a":{"b":1}}', '{"z":1,"y":2,"w":3}', '{"z":1,"y":3,"w":2}'),
        *(f'{{"t":{instant}}}' for instant in _DST),
        native_only=True,
    ),
    case("SimpleAggregateFunction(sum, UInt64)", "0", "18446744073709551615"),
    case("SimpleAggregateFunction(anyLast, Nullable(DateTime))", "NULL", "0", str(_DST[1])),
    case("SimpleAggregateFunction(groupUniqArrayArray, Array(String))", "[]", "['a', 'b']"),
]

# Neighbours have the same final value wherever that is possible.
_SETS = [("number", "0"), ("number", "4"), ("number", "1, 4"), ("number", "3000")]
_TEXT_SETS = [("toString(number)", rows) for _, rows in _SETS]

STATE_CASES = [
    *(
        states(function, "UInt64", *_SETS)
        for function in (
            *("sum", "uniq", "uniqExact", "uniqCombined", "uniqHLL12", "uniqUpTo(5)"),
            *("groupBitmap", "groupArray", "groupUniqArray", "topK(5)", "quantiles(0.5, 0.9)"),
            *("quantileExact(0.5)", "quantileTDigest(0.5)", "sumDistinct"),
        )
    ),
    states("uniqExact", "String", *_TEXT_SETS),
    states("groupBitmapIf", "UInt64, UInt8", *((f"{n}, 1", rows) for n, rows in _SETS)),
    states("uniqExact", "Nullable(UInt64)", *((f"toNullable({n})", rows) for n, rows in _SETS)),
    states("uniqExactMap", "Map(UInt8, UInt64)", *((f"map(1, {n})", rows) for n, rows in _SETS)),
    case(
        "AggregateFunction(1, groupBitmapOr, AggregateFunction(groupBitmap, UInt8))",
        *(f"char(1) || CAST(bitmapBuild([{n}]), 'String')" for n in (1, 2)),
    ),
    states("avg", "UInt64", ("number", "3"), ("number", "1, 1")),
    states("argMax", "String, UInt64", ("'a', number", "2"), ("'a', number", "3")),
    states("max", "DateTime", *((f"toDateTime({instant})", "1") for instant in _DST)),
    # 300 and 44 are equal in the UInt8 that version 0 of this state keeps.
    case(
        "AggregateFunction(1, sumMap, Array(UInt8), Array(UInt8))",
        *(f"(SELECT sumMapState([1], [1]) FROM numbers({rows}))" for rows in (300, 44)),
    ),
    case(
        "Map(String, AggregateFunction(uniqExact, UInt64))",
        *(f"map('a', (SELECT uniqExactState(number) FROM numbers({n}, 9)))" for n in (0, 1)),
    ),
]

TYPE_CASES = [*SCALAR_CASES, *COMPOSITE_CASES, *STATE_CASES]

_KEYS = [each for each in SCALAR_CASES if each.type.startswith(("Int", "Date", "UUID", "Enum"))]


def random_schema(rng, columns=6, rows=4):
    """Columns of nested types that every format carries. Each has `rows` values, maybe equal."""
    types = (_random_type(rng, depth=3) for _ in range(columns))
    return [case(data_type, *(draw() for _ in range(rows))) for data_type, draw in types]


def _random_type(rng, depth):
    """A type, and a function that draws one of its values."""
    kind = rng.choice(["scalar", "nullable", *(["array", "tuple", "map"] * 2 if depth else [])])
    if kind in ("scalar", "nullable"):
        scalar = rng.choice(SCALAR_CASES)
        data_type = scalar.type if kind == "scalar" else f"Nullable({scalar.type})"
        values = scalar.values + ["NULL"] * (kind == "nullable")
        return data_type, lambda: f"CAST({rng.choice(values)}, {literal(data_type)})"
    inner, draw = _random_type(rng, depth - 1)
    if kind == "array":
        return f"Array({inner})", lambda: _some(rng, "array", draw, f"Array({inner})")
    if kind == "map":
        key = rng.choice(_KEYS)
        data_type = f"Map({key.type}, {inner})"
        return data_type, lambda: _some(
            rng, "map", lambda: f"{rng.choice(key.values)}, {draw()}", data_type
        )
    other, draw_other = _random_type(rng, depth - 1)
    data_type = rng.choice([f"Tuple({inner}, {other})", f"Tuple(a {inner}, `b c` {other})"])
    return data_type, lambda: f"CAST(tuple({draw()}, {draw_other()}), {literal(data_type)})"


def _some(rng, constructor, draw, data_type):
    items = ", ".join(draw() for _ in range(rng.randrange(3)))
    return f"CAST({constructor}({items}), {literal(data_type)})"
