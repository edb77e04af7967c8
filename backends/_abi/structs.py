"""The structs of `HEADERS` as ctypes classes, so that Python and C++ share one declaration."""

import ctypes
import re
from pathlib import Path
from typing import Any

_SOURCES = Path(__file__).parent / "csrc"
SHARED_HEADERS = sorted((_SOURCES / "shared").glob("*.h"))  # both the GPUs and the CPU run these
UNBOUND_JOB_HEADER = _SOURCES / "host" / "unbound_job.h"
HEADERS = _SOURCES / "shared" / "job.h", UNBOUND_JOB_HEADER, _SOURCES / "host" / "launch.h"

_text = re.sub(r"//.*", "", "".join(path.read_text(encoding="utf-8") for path in HEADERS))
CONSTANTS = {name: int(value) for name, value in re.findall(r"constexpr int (\w+) = (\d+);", _text)}
(_dtype_names,) = re.findall(r"enum class Dtype : int32_t \{(.*?)\}", _text, re.S)
DTYPES = {name: code for code, name in enumerate(re.findall(r"\w+", _dtype_names))}

_types: dict[str, Any] = {"bool": ctypes.c_bool, "float": ctypes.c_float, "int64_t": ctypes.c_int64}
_types |= {"int32_t": ctypes.c_int32, "uint32_t": ctypes.c_uint32, "Dtype": ctypes.c_int32}
_dtype_members: set[str] = set()

for _struct, _body in re.findall(r"struct (\w+) \{(.*?)\};", _text, re.S):
    _fields = []
    for _type, _names in re.findall(r"(\w+\*?) ([^;]+);", _body):
        _ctype = ctypes.c_void_p if _type.endswith("*") else _types[_type]
        for _name, _count in re.findall(r"(\w+)(?:\[(\w+)\])?", _names):
            _fields.append((_name, _ctype * (CONSTANTS.get(_count) or int(_count)) if _count else _ctype))
            if _type == "Dtype":
                _dtype_members.add(_name)
    # With no __dict__, setting a member that the header lacks is an error.
    _types[_struct] = type(_struct, (ctypes.Structure,), {"_fields_": _fields, "__slots__": ()})

Struct = Any
Kind, UnboundJob = _types["Kind"], _types["UnboundJob"]
Functions, Kernel, Launch = _types["Functions"], _types["Kernel"], _types["Launch"]
LaunchAttribute, LaunchConfig = _types["LaunchAttribute"], _types["LaunchConfig"]


def initializer(value: Struct, member: str = "") -> str:
    """The struct as a C++ expression."""
    if isinstance(value, ctypes.Structure):
        return "{" + ", ".join(initializer(getattr(value, name), name) for name, *_ in value._fields_) + "}"
    if isinstance(value, ctypes.Array):
        return "{" + ", ".join(initializer(element, member) for element in value) + "}"
    return f"Dtype({value})" if member in _dtype_members else str(value).lower()
