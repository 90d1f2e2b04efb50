"""Ops: the functions on items that a stage fuses, and the random generators that they draw from."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from feedline.core.errors import locate
from feedline.core.stream import Context
from feedline.core.user_code import generators
from feedline.core.user_code.held_generators import LibraryGenerators, set_state, state_of
from feedline.datapipes._items import Items, copied
from feedline.datapipes._types import T, U
from feedline.streams.identity import StepIdentity

# Set while a user's pipe makes items, so that the pipes which it iterates join the same pass.
enclosing: ContextVar[Any] = ContextVar("enclosing", default=None)


class Habits(NamedTuple):
    """What a user's function asks of the step that runs it."""

    keeps_state: bool = False  # A resume must call it again on all the items before.
    in_order: bool = False  # One copy of it must get all the items.
    refills: bool = False  # It may return one buffer again and again, so its results are copied.
    reads_settings: bool = False  # The training loop may change what it does.
    may_draw: bool = False


NO_HABITS = Habits()


Apply = Callable[[Iterator[Any]], Iterator[object]]  # A plan does not know the type of its items.


class Op(NamedTuple):
    """One function from items to items in a stage.

    `apply` must be lazy, and must not take a StopIteration of user code for the end.
    """

    name: str  # For messages and `explain`. No state depends on it.
    identity: StepIdentity
    apply: Apply
    group: int | None = 1  # The items that make one, or None if that varies.
    user_code: bool = True
    habits: Habits = NO_HABITS
    unseeded: Apply | None = None  # A lazier `apply`, whose results cannot be sent.


def name_of(function: object) -> str:
    named = function if hasattr(function, "__name__") else getattr(function, "func", function)
    return getattr(named, "__name__", type(named).__name__)


def calling(verb: str, function: object) -> tuple[str, StepIdentity]:
    """The name and the identity of a step that calls a user's function. States hold the `verb`, so it never changes."""
    return f"{verb}({name_of(function)})", StepIdentity("call", verb=verb, function=name_of(function))


def _each(function: Callable[[T], U], items: Iterator[T]) -> Iterator[U]:
    """Not `map`, which a StopIteration from the function would end without a word."""
    return (function(item) for item in items)


def mapping(
    name: str,
    identity: StepIdentity,
    function: Callable[[Any], object],
    user_code: bool = True,
    habits: Habits = NO_HABITS,
) -> Op:
    return Op(name, identity, functools.partial(_each, function), user_code=user_code, habits=habits)


def draws_for(context: Context, *key: int) -> AbstractContextManager[None]:
    """The scope for user code that runs bit by bit."""
    return generators.Private.seeded(*key) if context.seeds else contextlib.nullcontext()


class Draws:
    """What `generators.call_seeded` does for one call, for code that runs bit by bit."""

    def __init__(self, code: object, *key: int) -> None:
        self._global, libraries = generators.Private.seeded(*key), LibraryGenerators(code)
        self._held = libraries.generators
        with libraries.seeded(*key):
            self._states = list(map(state_of, self._held))

    def _swap(self) -> None:
        for place, generator in enumerate(self._held):
            state, self._states[place] = self._states[place], state_of(generator)
            set_state(generator, state)

    def __enter__(self) -> None:
        self._global.__enter__()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        self._global.__exit__()


class Ops(tuple[Op, ...]):
    @property
    def name(self) -> str:
        return " > ".join(op.name for op in self)

    def apply(self, items: Iterator[object], unseeded: bool = False) -> Iterator[object]:
        for op in self:
            items = (op.unseeded if unseeded and op.unseeded else op.apply)(items)
            if op.habits.refills:
                items = map(copied, items)
        return items

    def _located(self, error: Exception, number: int) -> Exception:
        if isinstance(error.__cause__, StopIteration):  # A generator has made it into a RuntimeError.
            error = error.__cause__
        return locate(error, f"at item {number} of the pipe's {self.name}")

    def compute(self, chunk: Items, index: int) -> Items:
        """What the ops make of a chunk whose first item is number `index`. An error comes after the items before it."""
        made, inputs = Items([]), iter(chunk)
        token = enclosing.set(None)
        try:
            made.items.extend(self.apply(inputs))
        except Exception as error:
            made.error = self._located(error, index + len(chunk) - operator.length_hint(inputs) - 1)
        finally:
            enclosing.reset(token)
        return made

    def stream(self, items: Iterator[object], index: int = 0, unseeded: bool = False) -> Iterator[object]:
        """As `compute`, but each result is made when it is asked for."""
        number, input_failed = index - 1, False

        def counted() -> Iterator[object]:
            nonlocal number, input_failed
            try:
                for number, item in enumerate(items, index):  # noqa: B007
                    yield item
            except Exception:
                input_failed = True
                raise

        try:
            yield from self.apply(counted(), unseeded)
            return
        except Exception as error:
            if input_failed:
                raise
            failure = self._located(error, number)
        raise failure
