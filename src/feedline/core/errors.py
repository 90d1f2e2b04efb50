"""Errors that say where they happened."""

from __future__ import annotations

import operator


def locate(error: Exception, where: str) -> Exception:
    """`error` with `where` added, keeping its type and traceback."""
    if isinstance(error, StopIteration):  # Passed on as it is, it would end the epoch without a word.
        stopped = RuntimeError(f"StopIteration was raised {where}")
        stopped.__cause__ = error
        return stopped
    plain = (
        type(error).__str__ in (BaseException.__str__, OSError.__str__)
        and len(error.args) == 1
        and type(error.args[0]) is str
    )
    if not plain:
        error.add_note(f"Raised {where}.")
    elif f"({where})" not in error.args[0]:  # User code may raise one object many times.
        error.args = (f"{error.args[0]} ({where})",)
    return error


def describe(error: BaseException) -> str:
    """One line, with whatever `locate` has added."""
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def missing_extra(extra: str, error: ImportError) -> ImportError:
    """An error that says which of our extras to install."""
    return ImportError(f"This needs {error.name!r}, which comes with the `{extra}` extra: install feedline[{extra}].")


def checked_count(name: str, value: int, least: int = 1) -> int:
    """The argument of this name as an int. It raises if that is no integer, or is too small."""
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)
