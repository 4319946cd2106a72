"""Waiting for a condition, in place of sleeping."""

import inspect
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None], timeout: float = 30, explain: Callable[[], object] | None = None
) -> T:
    """Return the first true value of `condition`. On a timeout, `explain` adds to the failure's message."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            details = f"\n{explain()}" if explain else ""
            raise AssertionError(f"still {value!r} after {timeout} s: {_source(condition)}{details}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def _source(function: Callable[[], object]) -> str:
    try:
        return inspect.getsource(function).strip()
    except (OSError, TypeError):
        return repr(function)
