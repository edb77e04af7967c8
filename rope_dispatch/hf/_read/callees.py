"""Finds what a call in a method's source calls."""

import ast
import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from .._common.findings import UnprovenError
from .._common.functions import file_of
from . import syntax
from .files import syntax_of
from .names import is_named_for_rope, names_a_rotation
from .syntax import assignments, own_nodes


class Callee(NamedTuple):
    """
    Attributes:
        function: As a class or a file holds it, so not bound.
        receiver: The expression for its first parameter, if it is a method.
        cls: The receiver's class.
        attribute: The method's name on that class.
        path: From the attention module to the receiver or to the function, if one leads there.
        inherited_by: For a call through `super()`, the class that makes it.
    """

    function: Any
    receiver: ast.expr | None = None
    cls: type | None = None
    attribute: str = ""
    path: str | None = None
    inherited_by: type | None = None
    is_called_as_module: bool = False


class Resolver:
    """Knows the names of one method, and of the callees that have been written into it.

    Args:
        cls: The class of the method's first parameter.
        owner: The variable that holds the attention module.
        members: The attention module's, as in `members.py`.

    Attributes:
        known: The values of further expressions, by their source.
    """

    def __init__(
        self, method: FunctionType, definition: ast.FunctionDef, cls: type, owner: str, members: Mapping[str, Any]
    ) -> None:
        self._method, self._definition, self._cls, self._owner, self._members = method, definition, cls, owner, members
        code = method.__code__
        self._self, self._variables = code.co_varnames[0], {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.known: dict[str, Any] = {}

    def callee(self, call: ast.Call) -> Callee | None:
        func = call.func
        path = syntax.path_from(self._owner, func)
        if (member := self._members.get(path or "")) is not None:
            if isinstance(member, type) and issubclass(member, nn.Module):
                return Callee(member.forward, func, member, "forward", path, is_called_as_module=True)
            if isinstance(member, type):
                return self._method_of(func, "__call__")
            return Callee(member, path=path)
        if isinstance(func, ast.Attribute) and (method := self._method_of(func.value, func.attr)) is not None:
            return method
        value = self.value_of(func)
        return Callee(value) if callable(value) and not isinstance(value, type) else None

    def value_of(self, node: ast.expr) -> Any:
        """Of a name, or of attributes of a file or a class. None if only a run can tell."""
        if isinstance(node, ast.Name) and node.id in self.known:
            return self.known[node.id]
        if isinstance(node, ast.Name):
            return self._local(node.id) if node.id in self._variables else self._method.__globals__.get(node.id)
        if not isinstance(node, ast.Attribute):
            return None
        if self.known and (known := self.known.get(ast.unparse(node))) is not None:
            return known
        holder = self.value_of(node.value)
        if isinstance(holder, ModuleType | dict):  # a dict is a callee's globals
            return (holder if isinstance(holder, dict) else vars(holder)).get(node.attr)
        return getattr(holder, node.attr, None) if isinstance(holder, type) else None

    def lookups(self, node: ast.expr) -> list[tuple[object, str]]:
        """The objects and the attributes through which `value_of` finds a function."""
        if isinstance(node, ast.Name):
            return [] if node.id in self._variables else [(file_of(self._method.__globals__), node.id)]
        if not isinstance(node, ast.Attribute) or (holder := self.value_of(node.value)) is None:
            return []
        return (
            [(file_of(holder), node.attr)]
            if isinstance(holder, dict)
            else [*self.lookups(node.value), (holder, node.attr)]
        )

    def _method_of(self, receiver: ast.expr, attribute: str) -> Callee | None:
        inherited_by = None
        match receiver:
            case ast.Call(ast.Name("super"), [], []):
                inherited_by, receiver = self._cell("__class__"), ast.Name(self._self, ast.Load())
            case ast.Call(ast.Name("super") | ast.Attribute(attr="super"), [first, second], []):
                inherited_by, receiver = self.value_of(first), second
                if inherited_by is None:
                    return None
        is_self = isinstance(receiver, ast.Name) and receiver.id == self._self
        path = syntax.path_from(self._owner, receiver)
        cls = self._cls if is_self else self._members.get(path or "")
        if not isinstance(cls, type) or (inherited_by is not None and inherited_by not in cls.__mro__):
            return None
        owners = cls.__mro__[cls.__mro__.index(inherited_by) + 1 :] if inherited_by else cls.__mro__
        member = next((vars(owner)[attribute] for owner in owners if attribute in vars(owner)), None)
        if isinstance(member, staticmethod | classmethod):
            return Callee(member.__get__(None, cls), path=path or None)
        return (
            Callee(member, receiver, cls, attribute, path, inherited_by) if isinstance(member, FunctionType) else None
        )

    def _cell(self, name: str) -> Any:
        cells = dict(zip(self._method.__code__.co_freevars, self._method.__closure__ or (), strict=True))
        with contextlib.suppress(KeyError, ValueError):  # an empty cell
            return cells[name].cell_contents

    def _local(self, name: str) -> Any:
        """What the method imports, defines, has in its closure, or picks from a table of functions by device."""
        method, found = self._method, self._cell(name)
        for node in own_nodes(self._definition):
            for value in (value for target, value in assignments(node) or () if target == name):
                tables = (method.__globals__.get(part.id) for part in syntax.of_type(ast.Name, ast.walk(value)))
                found = next((table["cuda"] for table in tables if isinstance(table, dict) and "cuda" in table), None)
            if isinstance(node, ast.ImportFrom):
                for alias in (alias for alias in node.names if (alias.asname or alias.name) == name):
                    found = imported(node, alias, method)
        for code in method.__code__.co_consts:
            if isinstance(code, CodeType) and code.co_name == name:
                found = None if code.co_freevars else _defined(code, self._definition, method)
        return found if isinstance(found, FunctionType | functools.partial | ModuleType) else None


def imported(statement: ast.ImportFrom, alias: ast.alias, within: FunctionType) -> Any:
    """None if the import fails. Only what may rotate is imported, since that could be slow or have effects."""
    path = "." * statement.level + (statement.module or "")
    if names_a_rotation(alias.asname or alias.name) or is_named_for_rope(f"{path} {alias.name}"):
        with contextlib.suppress(ImportError):
            return getattr(importlib.import_module(path, within.__globals__.get("__package__")), alias.name, None)
    return None


def _defined(code: CodeType, definition: ast.FunctionDef, method: FunctionType) -> FunctionType:
    """A function that the method defines, with its defaults where those are literals."""
    function = FunctionType(code, method.__globals__)
    for node in syntax.of_type(ast.FunctionDef, ast.walk(definition)):
        if node is not definition and node.name == code.co_name:
            with contextlib.suppress(ValueError):
                function.__defaults__ = tuple(map(ast.literal_eval, node.args.defaults)) or None
    return function


def stateless_methods(cls: type, names: Iterable[str]) -> dict[str, Any] | None:
    """These methods and all that they call. None if one of them does anything else with its instance."""
    methods, waiting = {}, list(names)
    while waiting:
        if (name := waiting.pop()) in methods:
            continue
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, FunctionType) and member.__code__.co_argcount and not hasattr(member, "__wrapped__"):
            try:
                nodes = list(ast.walk(syntax_of(member)))
            except UnprovenError:
                return None
            own, mentions = member.__code__.co_varnames[0], syntax.of_type(ast.Name, nodes)
            used = [node.attr for node in syntax.of_type(ast.Attribute, nodes) if getattr(node.value, "id", 0) == own]
            if len(used) != sum(mention.id in (own, "super") for mention in mentions):
                return None
            waiting += used
        elif not isinstance(member, staticmethod):
            return None
        methods[name] = getattr(cls, name)
    return methods


def blank(cls: type) -> Any:
    """An instance without settings, on which a stateless method does what it does on any other."""
    instance: Any = object.__new__(cls)
    if isinstance(instance, nn.Module):
        nn.Module.__init__(instance)
    return instance
