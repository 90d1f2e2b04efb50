"""What the cache of `map` knows about libraries: which parts give results that depend only on their arguments.

This is a list of what is allowed. A part of these libraries that is not on it keeps a result out of the cache, and so
does any other compiled code. Python code from anywhere else is read, as the user's own is.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path, PurePath

import psutil

from feedline.core.digest import digest

_PACKAGES = {"feedline", "numpy", "pandas", "PIL", "pyarrow", "tokenizers", "torch", "torchvision", "transformers"}
_STANDARD_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
_SITE_FOLDERS = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# Messages are no part of a result, so printing, warning and logging are allowed.
_CALLABLE = _any_of(
    r"_?(abc|array|base64|binascii|bisect|blake2|builtins|cmath|collections|copy|copyreg|dataclasses|datetime)\..*",
    r"_?(difflib|enum|fractions|functools|hashlib|heapq|html|itertools|json|math|numbers|operator|pathlib|re)\..*",
    r"_?(reprlib|statistics|string|struct|textwrap|types|typing|unicodedata|urllib\.parse|zlib)\..*",
    r"argparse\.Namespace|ast\.literal_eval|contextlib\.(contextmanager|nullcontext|suppress).*",
    r"_io\.(BytesIO|StringIO)|_?warnings\.warn|(posix|nt)path\.(basename|dirname|join|split|splitext)",
    r"feedline\.(datasets\.features|datasets\._map\.calls|imaging\.transforms)\..*",
    r"numpy\.(\w+|(_core|dtypes|fft|linalg|ma|strings|lib\.stride_tricks)\..*)",
    r"pandas\.(DataFrame|Series|\w*Index|\w+Dtype|array|concat|isna|notna)",
    r"pandas\.(arrays|core\.(arrays|indexes|internals)|_libs\.internals)\..*",
    r"PIL\.Image(Chops|Draw|Enhance|Filter|Ops)?\..*",
    r"pyarrow\.(_?compute|lib)\..*",
    r"torch\.(\w+|(_C\._(fft|linalg|nn|special)|_jit_internal|amp|autograd\.grad_mode|functional|nn)\..*)",
    r"torch\.(_C\.TensorBase|_tensor|utils\._contextlib)\b.*",
    r"torchvision\.(transforms|tv_tensors)\..*",
    r"transformers\.tokenization_utils_base\.BatchEncoding",
)
_EXCEPTIONS = _any_of(
    r"builtins\.(__import__|breakpoint|compile|eval|exec|globals|hash|id|input|locals)",
    r"numpy\.(.*\.)?(datetime64|fromfile|fromregex|genfromtxt|load|loadtxt|memmap|save\w*)",
    r"PIL\.Image\.(effect_noise|open)",
    r"pyarrow\.(compute\.random|lib\.\w*(File|Reader|Writer|memory_map|_stream)\w*)",
    r"torch\.(compile|from_file|Generator|PyTorchFile\w+|[gs]et_\w+|nn\.parallel\..*)",
)
# Objects of these classes may be used, but making one may read files.
_READY_MADE = _any_of(
    r"feedline\.datasets\.(_column|_?dataset\w*|_formats\.formatting)\..*",
    r"PIL\.\w+\.\w*ImageFile",
    r"tokenizers\..*",
    r"transformers\.(activations|configuration_utils|generation\.\w+|modeling_utils|pytorch_utils|utils\.generic)\..*",
    r"transformers\.(models\.\w+\.)?(configuration|feature_extraction|modeling|tokenization)_\w+\..*",
)

# Methods of allowed objects that reach a file, the clock or an unseeded generator, or lead to code that we cannot see.
_OUTWARD = {"__builtins__", "__globals__", "__subclasses__", "astimezone", "fromtimestamp", "now", "today", "utcnow"}
_OUTWARD |= {"dump", "effect_spread", "fromfile", "push_to_hub", "query", "save", "show", "tofile", "timestamp"}
_OUTWARD |= {f"from_{what}" for what in ("csv", "file", "json", "json_file", "parquet", "pretrained", "text")}
_OUTWARD |= {f"to_{what}" for what in ("csv", "excel", "feather", "hdf", "json", "parquet", "pickle", "sql")}
_OUTWARD |= {"load_adapter", "load_from_disk", "save_pretrained", "save_to_disk", "save_vocabulary"}
_OUTWARD_OF_PATHS = set(dir(Path)) - set(dir(PurePath))


def outward_methods(with_paths: bool) -> set[str]:
    return _OUTWARD | _OUTWARD_OF_PATHS if with_paths else _OUTWARD


def is_installed(file: str) -> bool:
    return Path(file).is_absolute() and any(map(Path(file).is_relative_to, _SITE_FOLDERS + _STANDARD_FOLDERS))


def is_known(module: str) -> bool:
    """Whether the lists above speak for this module. A user's own `statistics.py` is not the standard one."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _PACKAGES
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or is_installed(file)


def may_call(name: str) -> bool:
    """`name` is that of a function or a class, after that of its module."""
    return bool(_CALLABLE.fullmatch(name)) and not _EXCEPTIONS.fullmatch(name)


def may_use(name: str) -> bool:
    """Whether an object of this class may be used."""
    return may_call(name) or bool(_READY_MADE.fullmatch(name))


@functools.cache
def version(package: str) -> str:
    """Changes with any file of a known package, so an editable install needs no new version number."""
    if package in sys.stdlib_module_names:
        return sys.version
    files = []
    for folder, inner, names in os.walk(sys.modules[package].__path__[0]):
        if "__init__.py" not in names:
            inner.clear()
        for path in (os.path.join(folder, name) for name in names if name.endswith((".py", ".so", ".pyd"))):
            status = os.stat(path)
            files.append((path, status.st_size, status.st_mtime))
    # A file that has changed since this process began may not be what it has loaded. It then shares with no other.
    process = psutil.Process()
    is_newer = max((changed for _, _, changed in files), default=0) > process.create_time() + 1
    return digest([repr(sorted(files)), (process.pid, process.create_time()) if is_newer else ()])
