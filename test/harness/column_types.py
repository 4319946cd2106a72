"""Every type that Debezium maps, with values that it and pg_outbox must send alike."""

from psycopg import sql

from harness.database import Database

SETUP = """
    CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE EXTENSION ltree;
    CREATE TYPE mood AS ENUM ('sad', 'happy');
    ALTER TYPE mood ADD VALUE 'so, so' BEFORE 'happy';
    CREATE DOMAIN price AS numeric(8, 3);
    CREATE DOMAIN label AS varchar(20);
    CREATE DOMAIN counter AS int;
"""

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
MOMENTS = ["2016-11-04 13:51:30.123456+02", "1969-12-31 23:59:59.5+00", "2020-01-01 00:00+00"]
FAR_MOMENTS = ["infinity", "-infinity", "0044-03-15 12:00+00 BC", "21016-11-04 13:51:30.1+00"]
DOCUMENTS = ['{"b": [1, 2.50, {"c": "x, y: \\"z\\""}], "a":null}', "null", ' "text" ', "[]", "1e2"]
DOCUMENTS += ['["a long string, with\\n\\u001f and \\\\", "\\\\u", "\\"", ""]']

SCALARS = {
    "bool": ["true", "false"],
    "bit(1)": ["1", "0"],
    "varbit(1)": ["1", "0"],
    "int2": ["-32768", "7"],
    "int4": ["2147483647", "0"],
    "int8": ["-9223372036854775808", "9007199254740993"],
    "oid": ["4294967295", "0"],
    "float4": ["1.5", "NaN", "Infinity", "-Infinity", "3.4e38", "0.1", "-0"],
    "float8": ["1e10", "NaN", "Infinity", "-Infinity", "1.2345e-5", "100", "-0"],
    "numeric(10,2)": ["12.34", "1.28", "-1.28", "0", "-1.29", "99999999.99"],
    "numeric(50,10)": ["1234567890123456789012345678901234567890.0123456789", "-922337203.6854775808"],
    "numeric(5)": ["255", "-256"],
    "numeric": ["1.50", "100", "0.000", "-0.000000001", "-1234567890123456789012345"],
    "money": ["1234.56", "-0.01", "0"],
    "text": ['a "b"\n\\ é 😀 \x1f', ""],
    "char(4)": ["ab"],
    '"char"': ["x"],
    "varchar(10)": ["abc"],
    "citext": ["MiXed"],
    "inet": ["192.168.0.1/24", "::1"],
    "cidr": ["10.1.0.0/16"],
    "macaddr": ["08:00:2b:01:02:03"],
    "macaddr8": ["08:00:2b:01:02:03:04:05"],
    "int4range": ["[1,5]", "empty"],
    "int8range": ["(,5)"],
    "numrange": ["[1.50,2]"],
    "daterange": ["[2020-01-01,2020-02-01)"],
    "tsrange": ["[2020-01-01 10:00,)"],
    "tstzrange": ["[2020-01-01 10:00+02,2021-01-01 00:00+00)"],
    "json": DOCUMENTS,
    "jsonb": DOCUMENTS,
    "hstore": ['b=>NULL, a=>"x \\"y\\""', ""],
    "uuid": [UUID],
    "xml": ['<a b="c">d</a>'],
    "ltree": ["a.b.c"],
    "tsvector": ["fat:2 cat:3A"],
    "mood": ["happy", "so, so"],
    "bytea": ["\\x00ff10", ""],
    "bit(12)": ["101000001111", "000000000001", "000000000000"],
    "varbit(20)": ["101", "1111111100000000"],
    "varbit": ["1000000001", "1", ""],
    "date": ["2016-11-04", "1969-12-31", "infinity", "-infinity", "0044-03-15 BC", "21016-11-04"],
    "time(0)": ["13:51:30"],
    "time(3)": ["13:51:30.123", "24:00"],
    "time": ["13:51:30.123456", "00:00", "24:00"],
    "timestamp(3)": MOMENTS + FAR_MOMENTS,
    "timestamp": MOMENTS + FAR_MOMENTS,
    "timestamptz(0)": MOMENTS,
    "timestamptz(2)": MOMENTS,
    "timestamptz": MOMENTS + FAR_MOMENTS,
    "timetz": ["13:51:30.12+02", "00:00:00+05:30", "23:00-03"],
    "interval": ["1 year 2 mons 3 days 04:05:06.789", "-1 day +02:00", "0", "-100:00:00.000001"],
    "point": ["(1.5,-2)"],
    "box": ["(3,4),(1,2)"],
    "lseg": ["[(1,2),(3,4)]"],
    "path": ["[(1,2),(3,4),(5,7)]", "((1,2),(3,4),(5,7))"],
    "polygon": ["((0,0),(1,1),(1,0))", "((0,0),(1,1),(1,0),(0,0))"],
    "circle": ["<(1,2),3.5>"],
    "line": ["{1,-1,0.5}"],
    "price": ["1.5"],
    "label": ["abc"],
    "counter": ["5"],
}

ELEMENTS = [
    *(
        "bool",
        "int2",
        "int4",
        "int8",
        "oid",
        "float4",
        "float8",
        "numeric(10,2)",
        "numeric",
        "text",
        "char(4)",
    ),
    *("varchar(10)", "citext", "inet", "cidr", "macaddr", "macaddr8", "int4range", "int8range", "numrange"),
    *("daterange", "tsrange", "tstzrange", "json", "jsonb", "hstore", "uuid", "ltree", "bytea", "date"),
    *("time(3)", "time", "timestamp(3)", "timestamp", "timestamptz(2)", "timestamptz", "timetz"),
]


def _array(values: list[str]) -> str:
    quoted = ('"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' for value in values)
    return "{" + ",".join(quoted) + "}"


def _arrays_of(name: str) -> list[str]:
    values = SCALARS[name][:2]
    return [_array(values), "{}", _array(values[:1])[:-1] + ",NULL}"]


TYPES = SCALARS | {f"{name}[]": _arrays_of(name) for name in ELEMENTS}
TYPES |= {"mood[]": ['{happy,"so, so"}', "{}"], "tsvector[]": ["{fat}"]}
ROWS = 1 + max(map(len, TYPES.values()))


def create_table(db: Database, table: str) -> None:
    """With a key called id, and a column for each type, which is named after it. No value is toasted."""
    columns = ", ".join(f"{sql.Identifier(name).as_string()} {name}" for name in TYPES)
    db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, {columns}) WITH (toast_tuple_target = 8160)")


def insert_rows(db: Database, table: str, first_id: int) -> None:
    """`ROWS` rows that hold all the values. The last holds only NULL."""
    for n in range(ROWS - 1):
        row = ", ".join(sql.quote(values[n % len(values)]) for values in TYPES.values())
        db.execute(f"INSERT INTO {table} VALUES ({first_id + n}, {row})")
    db.execute(f"INSERT INTO {table} VALUES ({first_id + ROWS - 1})")
