"""Reads one method: probes the calls that may rotate, and writes in the callees that lead to such calls."""

import ast
import copy
import itertools
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .._common.findings import UnprovenError
from .._common.functions import argument_names, decorator_chain, is_library_code
from .._common.once import Once
from .._read import inline, syntax
from .._read.arithmetic import Cut, cut_out, sums_of_products
from .._read.callees import Callee, Resolver, blank, stateless_methods
from .._read.files import syntax_of
from .._read.flow import Method
from .._read.hints import DEEPEST_CALLEE, Hints
from .._read.members import Members, names_that_may_rotate
from .._read.names import SWAP_NAME, is_named_for_rope, names_a_rotation, names_in, takes_cos_and_sin
from .._read.rewrite import extra_site
from .._read.settings import condition_of
from .._run.call_site import ProvenCall
from .._run.callee_guard import CutOut, ExtraSite, OwnCall, Stateless
from .copies import Copy
from .rotation import Written, proven_call, written_call

BY_HAND = "call rope_dispatch.apply_cos_sin there instead"


class Reader:
    """Raises `UnprovenError` if a call that is named like a rotation is none of ours.

    Attributes:
        calls: In the order of the new source.
        extras: What that source refers to besides. The first is the last of the method's sites, and so on.
        absorbed: The submodules' paths and the class's functions that the method is now served without.
        obstacles: Why calls that may lead to a rotation were not followed.
    """

    def __init__(self, cls: type, name: str, is_processor: bool, members: Members, hints: Hints, once: Once) -> None:
        function = decorator_chain(getattr(cls, name))[-1][0]
        definition, variables = copy.deepcopy(syntax_of(function)), function.__code__.co_varnames
        self._function, self._is_processor, self._hints, self._once = function, is_processor, hints, once
        self._definition = definition
        self._self, self._owner = variables[0], variables[is_processor]
        self._resolver = Resolver(function, definition, cls, self._owner, dict(members))
        self._rotating_members = names_that_may_rotate(cls, members, hints)
        self._proven: list[ProvenCall] = []
        self._given: dict[str, ast.expr] = {}  # the arguments, by the new names of the callees' parameters
        self._numbers = itertools.count(1)
        self.extras: list[ExtraSite] = []
        self.absorbed: set[object] = set()
        self.obstacles: list[str] = []

        self._cut_out(definition, function, cls)
        definition.body = self._block(definition.body, 0)
        self.calls = [self._proven[syntax.site_of(call).index] for call in syntax.rotations_in(definition)]
        if not self.calls and (left := [extra for extra in self.extras if isinstance(extra, OwnCall)]):
            raise UnprovenError(left[0].reason)
        has_torch = function.__globals__.get("torch") is torch and "torch" not in variables
        vocabulary = syntax.Vocabulary(self._owner, "torch" if has_torch else None)
        self.source = Method(function, function.__code__, vocabulary, is_processor, definition)

    def _block(self, statements: list[ast.stmt], depth: int) -> list[ast.stmt]:
        return [new for statement in statements for new in self._statement(statement, depth)]

    def _statement(self, statement: Any, depth: int) -> list[ast.stmt]:
        if syntax.is_scope(statement):
            return [statement]
        # A pair is followed through the branches of a statement, but not through those of an expression.
        if (branches := inline.as_branches(statement)) is not None and inline.chooses_a_pair(statement.value):
            return self._statement(branches, depth)
        for call in syntax.calls_in_header(statement):
            if syntax.is_rotation(call) or getattr(call, "is_read", False):
                continue
            if (replacement := self._call(call, statement, depth)) is not None:
                return self._block(replacement, depth)
        for holder in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            for field in ("body", "orelse", "finalbody") if not syntax.is_guard(statement) else ():
                if hasattr(holder, field):
                    setattr(holder, field, self._block(getattr(holder, field), depth))
        return [statement]

    def _call(self, call: Any, statement: ast.stmt, depth: int) -> list[ast.stmt] | None:
        """Marks a rotation, or returns the statements that take this one's place."""
        name, callee = syntax.last_name(call.func), self._resolver.callee(call)
        is_named = names_a_rotation(name)
        if callee is None or SWAP_NAME.search(name):
            self.obstacles += [f"by {name}, which is known only when it runs"] * is_named
            return None
        function = callee.function
        is_python = isinstance(function, FunctionType) and not is_library_code(_unwrapped(function))
        leads_on = is_python and self._hints.may_rotate(_unwrapped(function), callee.cls)
        leads_on |= is_python and not self._rotating_members.isdisjoint(names_in(_unwrapped(function)))
        rebinds = syntax.rebinds_its_arguments(statement, call)
        is_candidate = is_named or takes_cos_and_sin(function) or (is_python and rebinds and is_named_for_rope(name))
        is_candidate |= leads_on and self._has_arithmetic(function)
        # A callee's caller may still hold what the callee rebinds.
        written, results = written_call(call, rebinds and not depth), syntax.unpacked_count(statement, call)
        found = self._probed(name, callee, written, results) if is_candidate else None
        if isinstance(found, ProvenCall) and found.is_expected:
            self._serve(call, callee, found)
            return None

        # What has a rotation's name but computes something else is left alone as a whole, unless it wraps another.
        is_refused = isinstance(found, UnprovenError) and is_named and callee.cls is None
        may_enter = is_python and depth < DEEPEST_CALLEE and (not is_refused or _only_wraps(function))
        if may_enter and (leads_on or self._helps(callee, call, statement, depth)):
            if (branches := inline.as_branches(statement)) is not None:
                return [branches]
            call.is_read = True
            if (replacement := self._followed(name, callee, call, statement, depth, leads_on)) is not None:
                return replacement
        call.is_read = True
        if isinstance(found, ProvenCall) and (is_named or (takes_cos_and_sin(function) and not leads_on)):
            self._serve(call, callee, found)  # its first call will tell
        elif isinstance(found, UnprovenError) and is_refused:
            self._leave(call, name, found)
        elif isinstance(found, UnprovenError) and (is_named or takes_cos_and_sin(function)):
            self.obstacles.append(str(found))
        return None

    def _probed(self, name: str, callee: Callee, written: Written, results: int) -> ProvenCall | UnprovenError | None:
        """None for a submodule, and for a method that reads its instance, since each layer would need a proof."""
        if callee.is_called_as_module or callee.inherited_by:
            return None
        if results > 2:
            return UnprovenError(f"{name} returns {results} values, and not just q and k; {BY_HAND}")
        function = callee.function
        if callee.cls is not None:
            if (stateless := self._once(_stateless_method, callee.cls, callee.attribute)) is None:
                return None
            function = stateless.function
        try:
            return self._once(proven_call, name, function, written, key=(name, id(function), written))
        except UnprovenError as reason:
            return reason

    def _serve(self, call: ast.Call, callee: Callee, proven: ProvenCall) -> None:
        if callee.cls is not None and callee.receiver is not None:
            stateless = self._once(_stateless_method, callee.cls, callee.attribute)
            call.func = self._extra(stateless, "of", callee.receiver)
        self._mark(call, proven)
        self.absorbed |= {callee.path, getattr(callee.function, "__func__", callee.function)}

    def _extra(self, site: Any, member: str, *arguments: ast.expr) -> ast.expr:
        """Adds the site, and gives the expression for its member, or for a call of that."""
        reference = ast.Attribute(extra_site(len(self.extras)), member, ast.Load())
        self.extras.append(site)
        return ast.Call(reference, list(arguments), []) if arguments else reference

    def _leave(self, call: Any, name: str, reason: UnprovenError) -> None:
        """The method's other rotations are still served if a setting chooses this one, as in RoFormer."""
        if (condition := condition_of([call], self._definition, self._owner)) is None:
            raise reason
        call.func = self._extra(OwnCall(name, str(reason), condition.may_hold), "noted", call.func)

    def _mark(self, call: ast.Call, proven: ProvenCall) -> None:
        syntax.mark_rotation(call, syntax.Site(len(self._proven), proven.count))
        self._proven.append(proven)

    def _has_arithmetic(self, function: FunctionType) -> bool:
        try:
            return bool(sums_of_products(syntax_of(_unwrapped(function))))
        except UnprovenError:
            return False

    def _helps(self, callee: Callee, call: ast.Call, statement: ast.stmt, depth: int) -> bool:
        """Whether a callee that does not rotate would hide q's and k's norms, or only seem to read their results."""
        match statement:
            case ast.Assign([ast.Tuple([ast.Name(), ast.Name()])], value) if value is call and len(call.args) >= 2:
                if self._hints.may_norm_a_pair(callee.function):
                    return True
        names = argument_names(callee.function.__code__)[callee.receiver is not None :]
        given = (name for name, value in zip(names, call.args, strict=False) if getattr(value, "id", 0) in self._given)
        try:
            return depth > 0 and any(syntax.reads_only_metadata(syntax_of(callee.function), name) for name in given)
        except UnprovenError:
            return False

    def _followed(
        self, name: str, callee: Callee, call: ast.Call, statement: Any, depth: int, rotates: bool
    ) -> list[ast.stmt] | None:
        count, absorbed = len(self.extras), set(self.absorbed)
        is_own = getattr(callee.receiver, "id", None) == self._self and not (self._is_processor or callee.inherited_by)
        stands_alone = is_own or (
            issubclass(callee.cls or object, nn.Module) and bool(callee.path)
        )  # it can be patched by itself
        obstacles = len(self.obstacles)
        try:
            return self._written_in(name, callee, call, statement, depth, rotates, is_own)
        except _NothingFoundError:
            pass
        except UnprovenError as reason:
            if rotates and isinstance(reason, inline.ImmovableError):
                self.obstacles.append(f"inside {name}, which {reason}")
            elif rotates and not stands_alone:
                raise
        del self.extras[count:]
        self.absorbed = absorbed
        if stands_alone or not rotates:
            del self.obstacles[obstacles:]
        elif len(self.obstacles) == obstacles and self._hints.rotates_by_itself(_unwrapped(callee.function)):
            self.obstacles.append(f"inside {name}, in a way that no probe could recognise")
        return None

    def _written_in(
        self, name: str, callee: Callee, call: ast.Call, statement: Any, depth: int, rotates: bool, is_own: bool
    ) -> list[ast.stmt]:
        prefix = f"_{next(self._numbers)}_{name}_"
        duplicate = Copy(name, callee, call, self._function, self._resolver, self._owner, len(self.extras))
        self.extras.append(duplicate.guard)
        self._cut_out(duplicate.definition, duplicate.function, callee.cls)
        start, body, given = duplicate.statements(prefix)
        self._given |= given
        body = self._block(body, depth + 1)
        sites = [site for step in body for site in syntax.rotations_in(step)]
        takes_heads = any(self._is_given(site.args[0], given) for site in sites if site.args)
        if rotates and not (takes_heads or (sites and not is_own)):
            raise _NothingFoundError
        duplicate.guard.rotates = bool(sites)
        replacement = inline.guarded(statement, call, duplicate.test, [*start, *body], prefix)
        self.absorbed |= {callee.path, callee.function} if sites else set()
        return replacement

    def _is_given(self, heads: ast.expr, parameters: dict[str, ast.expr]) -> bool:
        names = syntax.loaded_names(heads)
        passed = (self._given[name] for name in names & self._given.keys())
        return not names.isdisjoint(parameters) or any(self._is_given(value, parameters) for value in passed)

    def _cut_out(self, definition: ast.FunctionDef, function: FunctionType, cls: type | None) -> None:
        """`cls` is that of the function's first parameter, if it is a method."""

        def call_for(cut: Cut) -> ast.Call | None:
            call = ast.Call(ast.Constant(None), [ast.Name(cut.heads, ast.Load()), *cut.tables], [])
            try:
                site, proven = self._once(_proven_cut, cut, function, cls, call, key=(cut.text(), function))
            except UnprovenError:
                return None
            if not proven.is_expected or proven.count != 1:
                return None
            receiver = [ast.Name(cut.receiver, ast.Load())] if cut.receiver else []
            call.func = self._extra(site, "of" if receiver else "function", *receiver)
            self._mark(call, proven)
            inline.placed_at(call, cut.last)
            return call

        if self._hints.rotates_by_itself(function):
            cut_out(definition, function, call_for)


class _NothingFoundError(Exception):
    pass


def _stateless_method(cls: type, attribute: str) -> Stateless | None:
    if (methods := stateless_methods(cls, [attribute])) is None:
        return None
    return Stateless(attribute, methods[attribute], blank(cls), methods)


def _proven_cut(cut: Cut, within: FunctionType, cls: type | None, call: ast.Call) -> tuple[ExtraSite, ProvenCall]:
    name, function = f"the rotation in {within.__qualname__}", cut.function(within)
    site: CutOut | Stateless = CutOut(name, function)
    if cut.receiver is not None:
        is_of_instance = cls is not None and cut.receiver == within.__code__.co_varnames[0]
        if cls is None or not is_of_instance or (methods := stateless_methods(cls, cut.helpers)) is None:
            raise UnprovenError("reads its instance")
        site = Stateless(name, function, blank(cls), methods)
    return site, proven_call(name, site.function, written_call(call, False))


def _only_wraps(function: FunctionType) -> bool:
    return not takes_cos_and_sin(function) and any(map(names_a_rotation, names_in(_unwrapped(function))))


def _unwrapped(function: Any) -> Any:
    while isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
        function = inner
    return function
