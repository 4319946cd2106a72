"""Random transactions on the tables. A statement need not succeed."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

from mirror.tables import Tables

# Declaring tables takes longer than a script. So seeds share theirs, and the last of a group migrates them.
SEEDS_PER_TABLES = 5

# Changes a row that the calling statement may have changed already.
NUDGE = (
    "CREATE OR REPLACE FUNCTION nudge(target int) RETURNS int LANGUAGE sql "
    "AS $$ UPDATE t SET n = n + 30 WHERE id = target; SELECT 1 $$"
)


@dataclass(frozen=True)
class Transaction:
    statements: tuple[str, ...]
    survives_errors: bool = False  # each statement has a savepoint
    ending: str = "COMMIT"  # or ROLLBACK, or PREPARE; nothing for a statement outside a transaction block
    is_read_late: bool = False  # its events are decoded only after the next transaction


@dataclass(frozen=True)
class Script:
    tables: Tables
    transactions: tuple[Transaction, ...]

    @property
    def alters_tables(self) -> bool:
        statements = (each for transaction in self.transactions for each in transaction.statements)
        return any(each.startswith(("ALTER", "DROP", "CREATE TABLE", "CREATE INDEX")) for each in statements)


def generate(seed: int) -> Script:
    group, place = divmod(seed, SEEDS_PER_TABLES)
    tables = Tables.random(Random(f"tables {group}"))
    writer = Writer(Random(seed), tables, migrates=place == SEEDS_PER_TABLES - 1)
    return Script(tables, tuple(writer.transactions()))


class Writer:
    def __init__(self, random: Random, tables: Tables, migrates: bool) -> None:
        self.random = random
        self.migrates = migrates
        self.tables = tables
        self.note = "note"
        self.names = 0

    def transactions(self) -> list[Transaction]:
        made = [Transaction((self.fill(), *self.fill_child()))]
        for _ in range(self.random.randint(4, 7)):
            if self.migrates and self.random.random() < 0.2:
                made.append(self.rewrite())
                continue
            statements = [each for _ in range(self.random.randint(1, 4)) for each in self.step()]
            ending = self.random.choices(["COMMIT", "PREPARE", "ROLLBACK"], [18, 1, 1])[0]
            made.append(
                Transaction(
                    tuple(statements), self.random.random() < 0.6, ending, self.random.random() < 0.25
                )
            )
        return made

    def step(self) -> list[str]:
        kinds = {
            self.insert: 5,
            self.update: 5,
            self.delete: 3,
            self.change_keys: 6,
            self.share_a_key: 4 if self.tables.deferral else 0,
            self.upsert: 0 if self.tables.deferral else 3,
            self.merge: 2,
            self.common_table_expression: 3,
            self.change_child: 5 if self.tables.link else 0,
            self.savepoint: 3,
            self.truncate: 1,
            self.migrate: 5 if self.migrates else 0,
        }
        return self.random.choices(list(kinds), list(kinds.values()))[0]()

    def one_of(self, *statements: str) -> list[str]:
        return [self.random.choice(statements)]

    def id(self) -> int:
        return self.random.randint(1, 8)

    def part(self) -> int:
        return self.random.choice([0, 0, 0, 1, 2])

    def big(self) -> str:
        return self.random.choice(["NULL", "'small'", f"repeat('{self.random.choice('xyz')}', 2100)"])

    def rows(self) -> str:
        a = self.id()
        return self.random.choice(["true", f"id = {a}", f"id >= {a}", f"id < {a}", f"id % 2 = {a % 2}"])

    def values(self, count: int) -> str:
        ids = self.random.sample(range(1, 9), count)
        return ", ".join(f"({id}, {self.part()}, {self.random.randint(0, 3)}, {self.big()})" for id in ids)

    def fill(self) -> str:
        # Rows that differ only in their key are the hardest to tell apart.
        alike = f"SELECT i, 0, 0, {self.big()} FROM generate_series(1, {self.random.randint(2, 7)}) i"
        return "INSERT INTO t (id, part, n, big) " + self.random.choice([alike, "VALUES " + self.values(5)])

    def fill_child(self) -> list[str]:
        link = ", ".join(self.tables.link)
        number = "(SELECT coalesce(max(cid), 0) FROM c) + row_number() OVER ()"
        return (
            [f"INSERT INTO c (cid, {link}) SELECT {number}, {link} FROM t WHERE {self.rows()}"]
            if link
            else []
        )

    def insert(self) -> list[str]:
        return self.one_of(
            f"INSERT INTO t (id, part, n, big) VALUES {self.values(1)}",
            f"INSERT INTO t (id, part, n, big) SELECT * FROM (VALUES {self.values(4)}) v (id, part, n, big) "
            "WHERE id NOT IN (SELECT id FROM t)",
            "INSERT INTO t (id) SELECT generate_series(1, 6) EXCEPT SELECT id FROM t ORDER BY 1",
        )

    def update(self) -> list[str]:
        change = self.random.choice(
            ["n = n + 1", "n = n + 1", "n = n", f"big = {self.big()}", f"{self.note} = 'v{self.id()}'"]
        )
        if self.random.random() < 0.15:
            return [NUDGE, f"UPDATE t SET n = n + nudge(id - 1) WHERE {self.rows()}"]
        return [f"UPDATE t SET {change} WHERE {self.rows()}"]

    def delete(self) -> list[str]:
        return [f"DELETE FROM t WHERE {self.random.choice([self.rows(), f'id = {self.id()}'])}"]

    def change_keys(self) -> list[str]:
        a, b = self.random.sample(range(1, 9), 2)
        choices = [
            [f"UPDATE t SET id = id + 1 WHERE id >= {a}"],
            [f"UPDATE t SET id = id - 1, n = n + 1 WHERE id <= {a}"],
            [f"UPDATE t SET id = {a + b} - id WHERE id IN ({a}, {b})"],
            ["UPDATE t SET id = 9 - id"],
            [f"UPDATE t SET part = (part + 1) % 3 WHERE {self.rows()}"],
            # A swap and a shift as they are done under an immediate constraint.
            [f"UPDATE t SET id = {to} WHERE id = {of}" for of, to in [(a, -50), (b, a), (-50, b)]],
            [f"UPDATE t SET id = -50 - id WHERE id >= {a}", "UPDATE t SET id = -49 - id WHERE id < -50"],
        ]
        if self.tables.surrogate:
            choices.append([f"UPDATE t SET ref = ref + 1000 WHERE {self.rows()}"])
        return self.random.choice(choices)

    def share_a_key(self) -> list[str]:
        """Two rows have one key for a few statements. Then the newer or the older one leaves."""
        a, b = self.random.sample(range(1, 7), 2)

        def one_row() -> str:
            end = self.random.choice(["min", "max"])
            return f"id = {b} AND ctid = (SELECT {end}(ctid) FROM t WHERE id = {b})"

        return [
            "SET CONSTRAINTS ALL DEFERRED",
            *self.one_of(
                f"UPDATE t SET id = {b} WHERE id = {a}", f"INSERT INTO t (id, n) VALUES ({b}, {a % 2})"
            ),
            *self.random.choice([[], [f"UPDATE t SET n = n + 1 WHERE {one_row()}"], self.update()]),
            *self.one_of(f"DELETE FROM t WHERE {one_row()}", f"UPDATE t SET id = {a} WHERE {one_row()}"),
            *self.random.choice([[], [], ["SET CONSTRAINTS ALL IMMEDIATE"]]),
        ]

    def upsert(self) -> list[str]:
        action = self.random.choice(
            ["NOTHING", "UPDATE SET n = t.n + 1", "UPDATE SET big = excluded.big", "UPDATE SET id = t.id + 1"]
        )
        key = ", ".join(self.tables.key)
        return [f"INSERT INTO t (id, part, n, big) VALUES {self.values(3)} ON CONFLICT ({key}) DO {action}"]

    def merge(self) -> list[str]:
        change = self.random.choice(["n = t.n + 1", "big = v.big", "id = t.id + 1"])
        return [
            f"MERGE INTO t USING (VALUES {self.values(4)}) v (id, part, n, big) ON t.id = v.id "
            f"WHEN MATCHED AND v.n = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET {change} "
            "WHEN NOT MATCHED THEN INSERT (id, part, n, big) VALUES (v.id, v.part, v.n, v.big)"
        ]

    def common_table_expression(self) -> list[str]:
        a = self.id()
        gone = f"WITH gone AS (DELETE FROM t WHERE {self.rows()} RETURNING *)"
        choices = [
            f"{gone} INSERT INTO t (id, part, n, big) SELECT id, part, n + 1, big FROM gone",
            f"{gone} INSERT INTO t (id, part, n, big) SELECT id + 1, part, n, big FROM gone",
            f"{gone} UPDATE t SET id = id - 1 WHERE id - 1 IN (SELECT id FROM gone)",
            f"WITH gone AS (DELETE FROM t WHERE id = {a}) INSERT INTO t (id, n) VALUES ({a}, 9)",
            f"WITH moved AS (UPDATE t SET id = id + 10 WHERE id = {a} RETURNING part) "
            f"INSERT INTO t (id, part) SELECT {a}, part FROM moved",
            f"WITH low AS (UPDATE t SET n = n + 1 WHERE id <= {a}) DELETE FROM t WHERE id = {a + 1}",
        ]
        if self.tables.link:
            choices.append(f"WITH kids AS (UPDATE c SET n = n + 1) DELETE FROM t WHERE id = {a}")
        return self.one_of(*choices)

    def change_child(self) -> list[str]:
        link = ", ".join(self.tables.link)
        some = f"cid % 3 = {self.id() % 3}"
        return self.one_of(
            *self.fill_child(),
            f"UPDATE c SET n = n + 1 WHERE {some}",
            "UPDATE c SET cid = cid + 1",
            f"UPDATE c SET ({link}) = (SELECT {link} FROM t WHERE id >= {self.id()} LIMIT 1) WHERE {some}",
            f"DELETE FROM c WHERE {some}",
        )

    def savepoint(self) -> list[str]:
        name = self.name("s")
        ending = self.random.choice(["ROLLBACK TO", "ROLLBACK TO", "RELEASE"])
        return [f"SAVEPOINT {name}", *self.step(), f"{ending} {name}"]

    def truncate(self) -> list[str]:
        targets = ["t", *(["c"] if self.tables.link else [])]
        if self.tables.partitioned_by:
            targets += ["t0", "t1", "t0, t2"]
        return [f"TRUNCATE {self.random.choice(targets)} CASCADE", *self.random.choice([[], self.insert()])]

    def name(self, stem: str) -> str:
        self.names += 1
        return f"{stem}{self.names}"

    def migrate(self) -> list[str]:
        """In the midst of other changes. A renamed column keeps its name up to the underscore."""
        kind = self.random.choice(["add", "default", "rename", "drop", "rename table", "index", "key"])
        if kind == "add":
            self.note = self.name("added")
            return [
                f"ALTER TABLE t ADD {self.note} text",
                f"UPDATE t SET {self.note} = 'a' WHERE {self.rows()}",
            ]
        if kind == "default":
            return [f"ALTER TABLE t ADD {self.name('added')} int DEFAULT 5"]
        if kind == "rename":
            former, self.note = self.note, self.name(f"{self.note}_")
            return [f"ALTER TABLE t RENAME {former} TO {self.note}"]
        if kind == "drop":
            return [f"ALTER TABLE t DROP {self.note}"]
        if kind == "rename table":
            return ["ALTER TABLE t RENAME TO u; DELETE FROM u WHERE id = 1; ALTER TABLE u RENAME TO t"]
        if kind == "index":
            return ["CREATE INDEX ON t (n)"]
        constraint = "UNIQUE" if self.tables.surrogate == "PRIMARY KEY" else "PRIMARY KEY"
        return [
            "ALTER TABLE t DROP CONSTRAINT t_key, "
            f"ADD CONSTRAINT t_key {constraint} ({', '.join(self.tables.key)}) {self.tables.deferral}"
        ]

    def rewrite(self) -> Transaction:
        """A migration that replaces or removes files, in a transaction of its own."""
        choices = [
            "VACUUM FULL t",
            "ALTER TABLE t ALTER n TYPE bigint",
            "ALTER TABLE t ALTER n TYPE bigint USING n + 1",
            f"ALTER TABLE t ADD {self.name('added')} serial",
        ]
        if self.tables.link:
            choices.append("ALTER TABLE c ALTER n TYPE bigint USING n + 1")
        if self.tables.partitioned_by:
            bounds = self.tables.bounds(3)
            columns, values = (
                ("id, part, ref", "100, 3, -1") if self.tables.surrogate else ("id, part", "100, 3")
            )
            identity = "ALTER TABLE t3 REPLICA IDENTITY FULL; " if self.tables.needs_full_identity else ""
            choices += [
                f"CREATE TABLE t3 PARTITION OF t {bounds}; INSERT INTO t (id, part) VALUES (100, 3)",
                f"CREATE TABLE t3 (LIKE t INCLUDING DEFAULTS); INSERT INTO t3 ({columns}) VALUES ({values}); "
                f"{identity}ALTER TABLE t ATTACH PARTITION t3 {bounds}",
                "ALTER TABLE t DETACH PARTITION t1",
                "DROP TABLE t2",
            ]
        return Transaction((self.random.choice(choices),), ending="")
