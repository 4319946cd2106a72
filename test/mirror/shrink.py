"""Makes a failing script as small as removing one thing at a time can."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import TypeVar

from mirror.scripts import Script, Transaction

T = TypeVar("T")


def shrink(script: Script, fails: Callable[[Script], bool]) -> Script:
    while True:
        start = script
        # After a success the same place is tried again, since it now holds the next candidate.
        place = 0
        while place < len(candidates := list(_simpler(script))):
            if fails(candidates[place]):
                script = candidates[place]
            else:
                place += 1
        if script == start:
            return script


def _simpler(script: Script) -> Iterator[Script]:
    transactions, tables = script.transactions, script.tables
    for fewer in _without_one(transactions):
        yield replace(script, transactions=fewer)
    for triggers in _without_one(tables.triggers):
        yield replace(script, tables=replace(tables, triggers=triggers))
    for i, transaction in enumerate(transactions):
        for simpler in _simpler_transactions(transaction):
            yield replace(script, transactions=(*transactions[:i], simpler, *transactions[i + 1 :]))
    for choice in fields(tables):
        if getattr(tables, choice.name) != choice.default:
            yield replace(script, tables=replace(tables, **{choice.name: choice.default}))


def _simpler_transactions(transaction: Transaction) -> Iterator[Transaction]:
    if not transaction.ending:
        return
    for statements in _without_one(transaction.statements):
        yield replace(transaction, statements=statements)
    if transaction != (plain := Transaction(transaction.statements)):
        yield plain


def _without_one(items: tuple[T, ...]) -> Iterator[tuple[T, ...]]:
    for i in reversed(range(len(items))):
        yield items[:i] + items[i + 1 :]
