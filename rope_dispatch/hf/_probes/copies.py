"""Copies a callee's body for its caller, with a guard that watches all that the copy relies on."""

import ast
import builtins
import copy
import inspect
from importlib.util import resolve_name
from types import FunctionType
from typing import Any

import torch

from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError
from .._common.functions import decorator_chain, loaded_globals
from .._read import inline, syntax
from .._read.callees import Callee, Resolver, imported
from .._read.files import syntax_of
from .._read.rewrite import extra_site
from .._run.callee_guard import CalleeGuard, Receiver


class Copy:
    """Raises `ImmovableError`.

    Args:
        method: The method that the body is written into.
        place: The guard's among that method's extra sites.

    Attributes:
        function: The callee, under its decorators.
        test: True while the copy does what the call would.
    """

    def __init__(
        self,
        name: str,
        callee: Callee,
        call: ast.Call,
        method: FunctionType,
        resolver: Resolver,
        owner: str,
        place: int,
    ) -> None:
        self._callee, self._call, self._method, self._resolver, self._owner = callee, call, method, resolver, owner
        self._place, self._dependencies = place, Dependencies()
        try:
            self.function = _under_idle_decorators(callee.function, self._dependencies)
            self.definition = copy.deepcopy(syntax_of(self.function))
        except UnprovenError:
            raise inline.ImmovableError("has a decorator with effects of its own, or no source") from None
        inline.check_movable(self.function, self.definition)

        called, member, receiver = callee.receiver or call.func, callee.function, None
        if callee.cls is None:
            for holder, attribute in resolver.lookups(call.func):
                self._dependencies.watch(holder, attribute)
        else:
            self._dependencies.watch_class(callee.cls, (callee.attribute, *_CALL_PATH * callee.is_called_as_module))
            # A call through `super()` finds the same method whatever the receiver holds.
            member = None if callee.inherited_by else member
            receiver = (
                None if callee.inherited_by else Receiver(callee.cls, callee.attribute, callee.is_called_as_module)
            )
        if "cat" in self.function.__code__.co_names:  # rewritten code joins tensors by itself
            self._dependencies.watch(torch, "cat")
        self.guard = CalleeGuard(name, member, self.function, callee.path, receiver, self._dependencies)
        self.test = ast.Call(self._member("is_as_read"), [copy.deepcopy(called)], [])

    def statements(self, prefix: str) -> tuple[list[ast.stmt], list[ast.stmt], dict[str, ast.expr]]:
        """Those that bind the parameters, the body, and the arguments by the parameters' new names."""
        variables = {name: _load(prefix + name) for name in inline.variables_of(self.definition)}
        names: dict[str, ast.expr] = self._globals() | variables
        start, given = self._binding(names, prefix)
        first = inspect.getargs(self.function.__code__).args[:1]

        def replacement(node: ast.AST) -> ast.AST | None:
            match node:
                case ast.Call(ast.Name("super"), [], []) if first:
                    # The bare name would give the caller a closure.
                    explicit = ast.Attribute(self._member("builtins"), "super", ast.Load())
                    return ast.Call(explicit, [self._member("defining_class"), copy.deepcopy(names[first[0]])], [])
                case ast.alias(name, alias):
                    return ast.alias(name, prefix + (alias or name))
                case ast.ExceptHandler(name=str(name)):
                    node.name = prefix + name
                case ast.Name(name, context) if name in names:
                    new = copy.deepcopy(names[name])
                    return ast.Name(new.id, context) if isinstance(new, ast.Name) else new
            return None

        for statement in syntax.of_type(ast.ImportFrom, ast.walk(self.definition)):
            for alias in statement.names:
                self._resolver.known[prefix + (alias.asname or alias.name)] = imported(statement, alias, self.function)
            path = "." * statement.level + (statement.module or "")
            statement.module, statement.level = resolve_name(path, self.function.__globals__.get("__package__")), 0
        if self.function.__closure__:  # the one cell that a movable function may have
            self.guard.defining_class = self.function.__closure__[0].cell_contents
            names["__class__"] = self._member("defining_class")
            self._resolver.known[ast.unparse(names["__class__"])] = self.guard.defining_class
        self._resolver.known[ast.unparse(self._member("file"))] = self.function.__globals__
        return start, syntax.replaced(ast.Module(self.definition.body, []), replacement).body, given

    def _globals(self) -> dict[str, ast.expr]:
        """A name stays as it is where it means the same in the caller, as a builtin or torch usually does."""
        scope, code, names = self.function.__globals__, self._method.__code__, {}
        shadowed = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        for name in loaded_globals(self.function):
            is_builtin = name not in scope and hasattr(builtins, name)
            is_alike = scope.get(name) is self._method.__globals__.get(name) and name not in {*shadowed, "super"}
            if is_alike and scope is self._method.__globals__:
                continue
            if is_builtin or (is_alike and scope.get(name) is torch):
                self._dependencies.watch_global(self.function, name)
                if is_alike:
                    self._dependencies.watch_global(self._method, name)
                    continue
            names[name] = ast.Attribute(self._member("builtins" if is_builtin else "file"), name, ast.Load())
        return dict(names)

    def _binding(self, names: dict[str, Any], prefix: str) -> tuple[list[ast.stmt], dict[str, ast.expr]]:
        """An argument that names the attention module or one of its parts takes the parameter's place in `names`."""
        receiver = [] if self._callee.receiver is None else [self._callee.receiver]
        arguments, keywords = copy.deepcopy((receiver + self._call.args, self._call.keywords))
        parameters = inspect.signature(self.function, follow_wrapped=False).parameters
        bound = inline.bound_arguments(self.function, arguments, keywords)
        leading = dict(zip(parameters, receiver, strict=False))
        stored = {name for statement in self.definition.body for name in syntax.stored_names(statement)}
        called = {getattr(call.func, "id", None) for call in syntax.of_type(ast.Call, ast.walk(self.definition))}
        kept = set()
        for name, value in (leading if bound is None else bound).items():
            path = syntax.path_from(self._owner, value)
            if name not in stored and (name in leading or path == "" or (path and name in called)):
                names[name] = value
                kept.add(name)
        if bound is None:
            self.guard.bound = _binder(self.function, self.definition, list(parameters))
            targets = ast.List([ast.Name(prefix + name, ast.Store()) for name in parameters], ast.Store())
            return [ast.Assign([targets], ast.Call(self._member("bound"), arguments, keywords))], {}
        given = {prefix + name: value for name, value in bound.items() if name not in kept}
        unbound = {prefix + name: self._default(it) for name, it in parameters.items() if name not in bound}
        return [ast.Assign([ast.Name(name, ast.Store())], value) for name, value in (given | unbound).items()], given

    def _default(self, parameter: inspect.Parameter) -> ast.expr:
        if parameter.default is parameter.empty:
            return ast.Dict([], []) if parameter.kind is parameter.VAR_KEYWORD else ast.Tuple([], ast.Load())
        if type(parameter.default) in (type(None), bool, int, float, str):
            return ast.Constant(parameter.default)
        self.guard.defaults[parameter.name] = parameter.default
        return ast.Subscript(self._member("defaults"), ast.Constant(parameter.name), ast.Load())

    def _member(self, name: str) -> ast.Attribute:
        return ast.Attribute(extra_site(self._place), name, ast.Load())


_CALL_PATH = "__call__", "_call_impl"


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _under_idle_decorators(method: Any, dependencies: Dependencies) -> FunctionType:
    """Such a decorator only passes the call on, as torchtitan's does until it is asked to compile."""
    *decorators, (function, _) = decorator_chain(method)
    dependencies.watch_definition(function)
    if function.__kwdefaults__:
        dependencies.follow(function.__kwdefaults__)
    for decorator, cell in decorators:
        definition = syntax_of(decorator)
        names = [getattr(it, "arg", None) for it in (definition.args.vararg, definition.args.kwarg)]
        (inner,) = (
            name
            for name, it in zip(decorator.__code__.co_freevars, decorator.__closure__ or (), strict=True)
            if it is cell
        )
        passes_on = list(map(ast.unparse, definition.body)) == ["return {}(*{}, **{})".format(inner, *names)]
        if not passes_on or decorator.__code__.co_argcount + decorator.__code__.co_kwonlyargcount:
            raise UnprovenError
        dependencies.watch_definition(decorator)
        dependencies.watch(cell, "cell_contents")
    return function


def _binder(function: FunctionType, definition: ast.FunctionDef, parameters: list[str]) -> FunctionType:
    """A function with the same signature, which returns its parameters."""
    arguments = copy.deepcopy(definition.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in syntax.of_type(ast.arg, ast.walk(arguments)):
        argument.annotation = None
    binder: FunctionType = eval(f"lambda {ast.unparse(arguments)}: [{', '.join(parameters)}]", {})
    binder.__defaults__, binder.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    binder.__qualname__ = function.__qualname__
    return binder
