"""Records the ops that a job makes, and repeats them on other tensors of the same shapes and strides.

At a few tokens, the reference's Python and its chains of views take longer than its launches. A tape has neither: it
is a function with a line for each op that computes or writes, and one `as_strided` for each view that they read.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch.memory import bytes_held, bytes_needed

_ELEMENTWISE = {"clamp", "ge", "gt", "ne", "__or__", "logical_or_"}  # the ops that check indices


class Tape(NamedTuple):
    """It holds no tensor."""

    run: Callable[[Sequence[Tensor]], None]
    # A view may join two of the given tensors. These are the place of the first, and the bytes needed from its start.
    reaches: tuple[tuple[int, int], ...]

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        """False if tensors that once shared a storage only lie side by side, as they may after DLPack."""
        return all(bytes_held(tensors[place]) >= size for place, size in self.reaches)


class _Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Recorder(TorchFunctionMode):
    """The code that runs under it must not read a tensor's values, and may start only from `tensors`.

    The tape's variables are numbered: first the given tensors, and then the result of each of its lines.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._sizes = [bytes_needed(tensor) for tensor in tensors]
        self._reaches: dict[int, int] = {}
        self._expressions: list[str] = []
        self._constants: dict[str, object] = {}
        self._last_lines: dict[int, int] = {}  # for each result, the last line that needs it
        self._is_complete = True
        # For each tensor: the variable that it is a view of, and that variable's geometry.
        self._bases = WeakIdKeyDictionary()
        self._views: dict[tuple[int, _Geometry], int] = {}
        for variable, tensor in reversed(list(enumerate(tensors))):
            self._bases[tensor] = variable, _Geometry.of(tensor)

    def tape(self) -> Tape | None:
        """None if the code used a tensor that a tape could not find, or ran where torch had turned modes off."""
        if not self._is_complete or not self._expressions:
            return None
        given = len(self._sizes)
        lines = [f"v{given + line} = {expression}" for line, expression in enumerate(self._expressions)]
        for variable, line in self._last_lines.items():
            lines[line] += f"; del v{variable}"
        unpacking = f"[{', '.join(f'v{variable}' for variable in range(given))}] = tensors"
        defined: dict[str, Any] = {}
        source = "\n    ".join(["def run(tensors):", unpacking, *lines])
        exec(compile(source, "<tape>", "exec"), {"__name__": __name__, **self._constants}, defined)
        return Tape(defined["run"], tuple(self._reaches.items()))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in _ELEMENTWISE or kwargs or not all(map(_is_row_or_number, args)):
            return self._record(function, args, kwargs or {})
        # Packed tokens' indices are read as one batch. An op on them as they were given spares the tape those views.
        vectors = [self._record(Tensor.squeeze, (own, 0), {}) if isinstance(own, Tensor) else own for own in args]
        return self._record(Tensor.unsqueeze, (self._record(function, vectors, {}), 0), {})

    def _record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        results, source = result if isinstance(result, tuple | list) else [result], args[0] if args else None
        tensors = {index: tensor for index, tensor in enumerate(results) if isinstance(tensor, Tensor)}
        may_write = "out" in kwargs or _may_write(function, source, result)
        if may_write or not all(_is_view_of(source, own) for own in tensors.values()):
            variable = self._call(function, args, kwargs)
            for index, tensor in tensors.items():
                if tensor not in self._bases:
                    own = variable if tensor is result else self._line(f"v{variable}[{index}]", [variable])
                    self._bases[tensor] = own, _Geometry.of(tensor)
        elif tensors and source in self._bases:
            for tensor in tensors.values():
                self._bases[tensor] = self._bases[source]
        return result

    def _call(self, function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]) -> int:
        read: list[int] = []
        arguments = [self._text_of(value, read) for value in args]
        arguments += [f"{name}={self._text_of(value, read)}" for name, value in kwargs.items()]
        return self._line(f"{self._constant(function)}({', '.join(arguments)})", read)

    def _line(self, expression: str, read: list[int]) -> int:
        given, line = len(self._sizes), len(self._expressions)
        self._expressions.append(expression)
        self._last_lines |= {variable: line for variable in (*read, given + line) if variable >= given}
        return given + line

    def _constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _text_of(self, value: object, read: list[int]) -> str:
        """Adds the variables in it to `read`."""
        if isinstance(value, tuple | list) and any(isinstance(member, Tensor) for member in value):
            return f"({', '.join(self._text_of(member, read) for member in value)},)"
        if not isinstance(value, Tensor):
            return self._constant(value)
        read.append(self._variable_of(value))
        return f"v{read[-1]}"

    def _variable_of(self, tensor: Tensor) -> int:
        if tensor not in self._bases:
            self._is_complete = False
            return 0
        (base, base_geometry), geometry = self._bases[tensor], _Geometry.of(tensor)
        if geometry == base_geometry:
            return int(base)
        if (base, geometry) not in self._views:
            distance = geometry.offset - base_geometry.offset
            reach = distance * tensor.element_size() + bytes_needed(tensor)
            if base < len(self._sizes) and reach > self._reaches.get(base, self._sizes[base]):
                self._reaches[base] = reach
            offset = f", v{base}.storage_offset() + {distance}" if distance else ""
            view = f"v{base}.as_strided({geometry.shape}, {geometry.strides}{offset})"
            self._views[base, geometry] = self._line(view, [base])
        return self._views[base, geometry]


def _is_row_or_number(value: object) -> bool:
    return not isinstance(value, Tensor) or (value.ndim == 2 and value.shape[0] == 1)


def _may_write(function: Any, source: object, result: object) -> bool:
    """An in-place method does, and so may an op of `torch.ops`, whatever its name and its schema say."""
    if hasattr(function, "overloads") or hasattr(function, "overloadpacket"):
        return not isinstance(result, int)  # a question about a tensor
    return function.__name__ == "__setitem__" or (result is source and function.__name__.endswith("_"))


def _is_view_of(source: object, tensor: Tensor) -> bool:
    """A view as another dtype counts as a result."""
    if not isinstance(source, Tensor) or source.dtype != tensor.dtype:
        return False
    return source.untyped_storage() is tensor.untyped_storage()
