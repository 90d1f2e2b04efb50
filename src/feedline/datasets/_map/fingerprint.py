"""A digest of a function, and of all the code and values that it can reach.

Python code counts by its bytecode, wherever it is installed, and values count by their content. The libraries in
`libraries.py` count by their files. Whatever else the function can reach, such as `open`, `os.environ` or a compiled
extension, could give another result tomorrow. There is then no digest, and the error says what was in the way.

Of a module or a class only the members are read whose names the code uses. Reading one member may bring up more names,
so they wait in a list until no new name turns up.

A set of strings has another order in each process. That order counts, unless the set is held under a name that the code
uses only for `x in name` or `len(name)`.
"""

from __future__ import annotations

import abc
import copyreg
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import logging
import pickle
import sys
import types
import typing
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.core.deferred import is_instance
from feedline.core.digest import digest
from feedline.core.user_code.functions import MISSING, cells_of, content_of
from feedline.datasets._map import bytecode, libraries

_SCALARS = {type(None), bool, int, float, str, bytes}
_PICKLED = _SCALARS | {tuple, list, dict, bytearray}
_COMPILED_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_METHODS = (FunctionType, classmethod, staticmethod)
_CONSTRUCTORS = {"__init__", "__post_init__"}
_PROTOCOLS = {"get", "items", "keys", "read", "write"}  # Libraries call these methods of any object.
_BY_TEXT = {"__dict__", "__getattribute__", "attrgetter", "dir", "getattr", "methodcaller", "setattr", "vars"}
_BOOKKEEPING = {"__annotations__", "__dataclass_fields__", "__firstlineno__", "__orig_bases__", "__slotnames__"}
_BOOKKEEPING |= {"__annotate_func__", "__annotations_cache__", "__parameters__", "_abc_impl"}


class Unprovable(Exception):
    """Nothing shows that another call would give the same. The message ends a sentence that starts with "because"."""


class _TypeOf(NamedTuple):
    """The class of an object that exists already, as against a class that the code may call."""

    kind: type


class _NamedSet(NamedTuple):
    """A set that is a global, a closure variable or an attribute."""

    name: str
    members: set[object] | frozenset[object]


def _named(namespace: object) -> object:
    """A dict of variables or attributes, with its sets marked. Anything else stays as it is."""
    if type(namespace) is not dict:
        return namespace
    return {n: _NamedSet(n, value) if type(value) in (set, frozenset) else value for n, value in namespace.items()}


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_library_class(kind: type) -> bool:
    """A class that is made at run time may claim a library's module, but is not found there."""
    found: object = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    is_compiled = any(isinstance(member, _COMPILED_METHODS) for member in vars(kind).values())
    return libraries.is_known(kind.__module__) and (found is kind or is_compiled)


def _is_users(function: FunctionType) -> bool:
    home = function.__globals__.get("__name__") or ""
    return not (libraries.is_known(home) or libraries.is_installed(function.__code__.co_filename))


def _is_generated(kind: type, member: object) -> bool:
    """The methods that `dataclass` writes use nothing but the fields."""
    if not (dataclasses.is_dataclass(kind) and isinstance(member, FunctionType)):
        return False
    return inspect.unwrap(member).__code__.co_qualname.startswith("__create_fn__.")


def _imported(function: FunctionType, wanted: bytecode.Import) -> ModuleType | None:
    """A library that the function has yet to import is left alone, since it may be meant for the workers only."""
    package = wanted.name.partition(".")[0]
    if not (wanted.level or package in sys.modules or package in sys.stdlib_module_names):
        if (spec := importlib.util.find_spec(package)) is None:
            return None
        if libraries.is_installed(spec.origin or ""):
            raise Unprovable(f"it imports {package}, which is not loaded yet")
    return __import__(wanted.name, function.__globals__, None, wanted.members or (), wanted.level)


class _Hasher(pickle.Pickler):
    """Pickle walks through the plain containers, and `persistent_id` describes all else in terms of those."""

    def __init__(self) -> None:
        self.state = hashlib.sha256()
        self.write = self.state.update
        super().__init__(self, 5)
        self.fast = True  # Otherwise the digest would depend on which equal strings are one object.
        self.backends: list[Any] = []  # Those of transformers' tokenizers.
        self.attributes: set[str] = set()
        self._names: set[str] = set()  # Of globals and builtins.
        self._texts: set[str] = set()
        self._opened: set[str] = set()
        self._sets: list[_NamedSet] = []
        self.makes_sets = False
        self._seen: dict[object, tuple[int, object]] = {}
        self._modules: list[tuple[ModuleType, set[str]]] = []  # With the names of the members that wait.
        self._methods: list[tuple[type, str]] = []
        self._has_paths = self._has_dated_template = False

    def read(self, value: object) -> None:
        self.dump(value)
        while members := [*self._wanted_methods(), *self._wanted_members()]:
            self.dump(members)
        self.dump([members for name, members in self._sets if name in self._opened or self._looks_up_by_text])
        used = self.attributes | self._texts if self._looks_up_by_text else self.attributes
        if outward := used & libraries.outward_methods(self._has_paths):
            raise Unprovable(f"it uses `.{min(outward)}`, which may depend on more than its arguments")
        if self._has_dated_template and "apply_chat_template" in used:
            raise Unprovable("its tokenizer's chat template reads the clock")

    @property
    def _looks_up_by_text(self) -> bool:
        return bool(_BY_TEXT & (self.attributes | self._names))

    def _wanted_methods(self) -> Iterator[object]:
        constructs = "type" in self._names or "__class__" in self.attributes
        for kind, name in list(self._methods):
            if name in self.attributes or (constructs if name in _CONSTRUCTORS else self._looks_up_by_text):
                self._methods.remove((kind, name))
                yield _TypeOf(kind), name, vars(kind)[name]

    def _wanted_members(self) -> Iterator[object]:
        for module, waiting in self._modules:
            for name in sorted(waiting if self._looks_up_by_text else waiting & self.attributes):
                waiting.remove(name)
                yield module, _named({name: getattr(module, name, None)})

    def _earlier(self, key: object, value: object) -> tuple[int] | None:
        """None the first time, and after that the number of that time. Holding the value keeps its id from reuse."""
        if key in self._seen:
            return (self._seen[key][0],)
        self._seen[key] = len(self._seen), value
        return None

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind in _PICKLED:
            return None
        if kind is _TypeOf:
            return self._earlier(("type", id(value.kind)), value) or self._class(value.kind)
        if kind is CodeType:
            return bytecode.meaning(value)
        if kind is _NamedSet:
            self._sets.append(value)
            return "named", type(value.members).__name__, sorted(value.members, key=repr)
        if kind in (set, frozenset):
            self.makes_sets |= any(type(member) is not int for member in value)  # As by `value - other`.
            return kind.__name__, list(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return kind.__name__, digest(value)
        return self._earlier(id(value), value) or self._described(value)

    def _described(self, value: object) -> object:
        if isinstance(value, type):
            return self._called_class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, types.MethodType):
            self.attributes.add(value.__name__)
            is_theirs = libraries.is_known(getattr(value.__func__, "__globals__", {}).get("__name__") or "")
            # A library's method is allowed if its object is, unless a decorator has wrapped a method of the user's.
            by_name = is_theirs and libraries.is_known(value.__module__)
            return value.__qualname__ if by_name else value.__func__, value.__self__
        if isinstance(value, (types.BuiltinFunctionType, types.MethodWrapperType, *_COMPILED_METHODS)):
            return self._compiled(value)
        if isinstance(value, property):
            return _TypeOf(type(value)), value.fget, value.fset, value.fdel
        if isinstance(value, functools.cached_property):
            return "cached", value.func
        if isinstance(value, classmethod | staticmethod):
            self.attributes |= _CONSTRUCTORS if isinstance(value, classmethod) else set()
            return type(value).__name__, value.__func__
        if isinstance(value, types.MappingProxyType):
            return "proxy", dict(value)
        if isinstance(value, logging.Logger):
            return ("logger",)
        return self._object(value)

    def _vouched(self, module: str, name: str, allows: Callable[[str], bool] = libraries.may_call) -> tuple[str, str]:
        if not (libraries.is_known(module) and allows(f"{module}.{name}")):
            raise Unprovable(f"it uses {module}.{name}, which may depend on more than its arguments")
        self._names |= {name} & _BY_TEXT
        return f"{module}.{name}", libraries.version(module.partition(".")[0])

    def _compiled(self, function: Any) -> object:
        owner = getattr(function, "__self__", getattr(function, "__objclass__", None))
        if owner is None or isinstance(owner, ModuleType) or getattr(function, "__module__", None):
            return self._vouched(function.__module__ or "an extension", function.__name__)
        self.attributes.add(function.__name__)
        if isinstance(owner, type):
            return self._vouched(owner.__module__, owner.__qualname__), function.__name__
        return owner, function.__name__

    def _module(self, module: ModuleType) -> object:
        waiting = {name for name in dir(module) if not _is_special(name) or name in ("__version__", "__file__")}
        self._modules.append((module, waiting))
        if libraries.is_known(module.__name__):
            return _TypeOf(type(module)), module.__name__
        # Plain settings may be read without a name in the code, as by `"{0.size}".format(settings)`.
        plain = {name: value for name, value in vars(module).items() if name in waiting and type(value) in _SCALARS}
        return _TypeOf(type(module)), module.__name__, plain, vars(module).get("__getattr__")

    def _function(self, function: FunctionType) -> object:
        code, scope, cells = function.__code__, function.__globals__, dict[str, object]()
        for name, cell in cells_of(function).items():
            if (content := content_of(cell)) is not MISSING:  # The cell named `__class__` only serves `super()`.
                cells[name] = _TypeOf(cell.cell_contents) if name == "__class__" else content
        if libraries.is_known(home := scope.get("__name__") or ""):
            # A decorator gives its wrapper the name of what it wraps, and holds that in a cell.
            is_own = libraries.is_known(function.__module__ or "")
            known_as = (function.__module__, function.__qualname__) if is_own else (home, code.co_qualname)
            self.attributes |= _CONSTRUCTORS if known_as == ("dataclasses", "replace") else set()
            return self._vouched(*known_as), code, _named(cells)
        found = bytecode.references(code)
        self.attributes |= found.attributes
        self._names |= found.globals
        self._texts |= found.texts
        self._opened |= found.opened
        self.makes_sets |= bytecode.makes_sets(code)
        builtins = getattr(function, "__builtins__")  # noqa: B009 (Some versions of the stubs lack it.)
        reached = {
            n: (scope if n in scope else builtins)[n] for n in sorted(found.globals) if n in scope or n in builtins
        }
        imports = [_imported(function, wanted) for wanted in found.imports]
        own = function.__name__, function.__doc__, function.__defaults__, function.__kwdefaults__, vars(function)
        return code, own, _named(cells), _named(reached), imports

    def _called_class(self, kind: type) -> object:
        if _is_library_class(kind):
            return self._vouched(kind.__module__, kind.__qualname__), _TypeOf(kind)
        bases = [base for base in kind.__mro__[1:] if base not in (object, abc.ABC, typing.Generic)]
        return _TypeOf(kind), [vars(kind).get(name) for name in sorted(_CONSTRUCTORS)], bases

    def _class(self, kind: type) -> object:
        self._has_paths |= issubclass(kind, PurePath)
        if _is_library_class(kind):
            return self._vouched(kind.__module__, kind.__qualname__, libraries.may_use), self._patches(kind)
        # A base class from a library may call any method.
        is_open = any(_is_library_class(base) for base in kind.__mro__ if base not in (object, abc.ABC, typing.Generic))
        members: dict[str, object] = {}
        for name, member in vars(kind).items():
            if name in _BOOKKEEPING or isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
                continue
            if name not in _CONSTRUCTORS and _is_generated(kind, member):
                member = inspect.unwrap(member).__code__
            is_implied = is_open or _is_special(name) or name in _PROTOCOLS
            if isinstance(member, _METHODS) and (name in _CONSTRUCTORS or not is_implied):
                self._methods.append((kind, name))
                member = getattr(getattr(member, "__func__", member), "__code__", None)
            members[name] = member
        fields = list(vars(kind).get("__dataclass_fields__", ()))
        return kind.__qualname__, [_TypeOf(base) for base in (type(kind), *kind.__bases__)], _named(members), fields

    def _patches(self, kind: type) -> list[object]:
        """What a user may have put on a library's class: plain settings, and methods of their own."""
        return [
            (name, member)
            for base in kind.__mro__
            for name, member in vars(base).items()
            if (type(member) in _SCALARS and not _is_special(name))
            or (isinstance(member, FunctionType) and _is_users(member))
        ]

    def _object(self, value: Any) -> object:
        kind = type(value)
        if hasattr(kind, "__fingerprint__"):
            return _TypeOf(kind), value.__fingerprint__()
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested or not (value.is_cpu or value.is_cuda):
                raise Unprovable("it uses a tensor that is not a plain one on the CPU or on CUDA")
            return _TypeOf(kind), value.device.type, digest(value), value.grad, vars(value)
        if is_instance(value, "tokenizers", "Tokenizer"):
            return self._backend(value), value.truncation, value.padding, value.encode_special_tokens
        if is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
            return self._tokenizer(value)
        if hasattr(kind, "cache_info"):
            raise Unprovable(f"it uses {value.__qualname__}, which remembers its earlier calls")
        try:
            reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
        except Exception as error:
            raise Unprovable(f"it uses a {kind.__module__}.{kind.__qualname__}, which cannot be pickled") from error
        if isinstance(reduced, str):  # It goes by its name, as a dtype or a compiled function does.
            return self._vouched(getattr(value, "__module__", None) or kind.__module__, reduced)
        make, arguments, *state = reduced
        parts = [part for part in (make, *arguments) if part is not kind and part is not getattr]
        state = [list(part) if isinstance(part, Iterator) else _named(part) for part in state]
        # A class may leave out of its pickle what its methods still use.
        return _TypeOf(kind), parts, state, None if _is_library_class(kind) else _named(object.__getstate__(value))

    def _backend(self, backend: Any) -> object:
        if getattr(backend.model, "dropout", None) or getattr(backend.model, "alpha", None):
            raise Unprovable("its tokenizer draws random numbers")
        steps = backend.normalizer, backend.pre_tokenizer, backend.model, backend.post_processor, backend.decoder
        return steps, sorted(backend.get_added_tokens_decoder().items())

    def _tokenizer(self, tokenizer: object) -> object:
        """Each call sets the backend's truncation and padding anew, so what the last call has left does not count."""
        state = vars(tokenizer) | {"deprecation_warnings": None}
        if is_instance(backend := state.get("_tokenizer"), "tokenizers", "Tokenizer"):
            self.backends.append(backend)
            state["_tokenizer"] = self._backend(backend)
        self._has_dated_template |= "strftime_now" in str(state.get("chat_template"))
        return _TypeOf(type(tokenizer)), _named(state)


class Fingerprint(NamedTuple):
    values: str  # Of the code and its values. If this is another after a call, the call has had an effect.
    settings: str  # Of what libraries keep for themselves, and results depend on.


def fingerprint(value: object) -> Fingerprint:
    """Raises `Unprovable` if there is none."""
    hasher = _Hasher()
    try:
        hasher.read(value)
    except Unprovable:
        raise
    except Exception as error:  # Other people's objects fail in many ways.
        raise Unprovable(f"what it uses could not be read ({type(error).__name__}: {error})") from error
    devices = [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")]
    settings = [libraries.version("feedline"), torch.get_default_dtype(), torch.get_float32_matmul_precision(), devices]
    if hasher.attributes & {"backend_tokenizer", "_tokenizer"}:  # The code may call a backend as it was left.
        settings += [(backend.truncation, backend.padding) for backend in hasher.backends]
    if hasher.makes_sets:
        settings.append(hash("feedline"))  # Processes that agree on this give their sets of strings the same order.
    return Fingerprint(hasher.state.hexdigest(), repr(settings))
