"""Finds a rotation that is written out inside a larger function, and cuts it out as a function that can be probed.

a, b = q.chunk(2, -1)                            def rotation(q, cos, sin):
q = q * cos + torch.cat([-b, a], -1) * sin           a, b = q.chunk(2, -1)
                                                     return q * cos + torch.cat([-b, a], -1) * sin
"""

import ast
import copy
import itertools
import re
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from . import syntax
from .names import COS_NAME, SIN_NAME, SWAP_NAME, TABLE_NAME, is_named_for_rope
from .syntax import loaded_names, stored_names

_MOST_STEPS = 8  # statements on either side of the products
# These have no effects, so a statement that calls nothing else may run later than it was written.
_PLUMBING = re.compile(
    r"float|double|to|type_as|reshape|reshape_as|view|view_as|flatten|unflatten|unsqueeze|contiguous|size"
    r"|chunk|split|unbind|cat|concat|stack|flip|repeat_interleave|view_as_complex|view_as_real|cos|sin"
)


class Cut(NamedTuple):
    """One way to make a function of some statements of a block."""

    steps: list[ast.stmt]
    last: ast.stmt  # the statement that holds the result
    result: ast.expr
    heads: str
    tables: list[ast.expr]  # variables, or factors that are computed where the function is called
    receiver: str | None  # the variable whose methods the steps call, as in `self.rotate_half(q)`
    helpers: list[str]  # those methods

    def text(self) -> str:
        """Alike for q's and k's, so that one probe serves both."""
        return ast.unparse(self._definition())

    def function(self, within: FunctionType) -> FunctionType:
        module = ast.fix_missing_locations(ast.Module([self._definition()], []))
        compiled = compile(module, within.__code__.co_filename, "exec", dont_inherit=True)
        return FunctionType(next(code for code in compiled.co_consts if isinstance(code, CodeType)), within.__globals__)

    def _definition(self) -> ast.FunctionDef:
        parameters = [f"_table{place}" for place in range(len(self.tables))]
        if [_trigonometry(table) for table in self.tables] == ["cos", "sin"]:
            parameters = ["cos", "sin"]
        renamed, factors = {self.heads: "_x"}, {}
        for table, parameter in zip(self.tables, parameters, strict=True):
            if isinstance(table, ast.Name):
                renamed[table.id] = parameter
            else:
                factors[ast.dump(table)] = parameter
        for name in (name for step in self.steps for name in sorted(stored_names(step))):
            renamed.setdefault(name, f"_step{len(renamed)}")

        def replacement(node: ast.AST) -> ast.AST | None:
            if isinstance(node, ast.Name):
                return ast.Name(renamed.get(node.id, node.id), node.ctx)
            return ast.Name(factors[dump], ast.Load()) if factors and (dump := ast.dump(node)) in factors else None

        signature = ", ".join(filter(None, (self.receiver, "_x", *parameters)))
        (definition,) = syntax.of_type(ast.FunctionDef, ast.parse(f"def rotation({signature}): pass").body)
        body = [*self.steps, ast.copy_location(ast.Return(self.result), self.last)]
        definition.body = [syntax.replaced(copy.deepcopy(statement), replacement) for statement in body]
        return ast.copy_location(definition, body[0])


def sums_of_products(node: ast.AST) -> list[ast.BinOp]:
    """Those that look like `a * cos + b * sin`, and the products of complex numbers."""
    nodes = list(syntax.own_nodes(node))
    complex_names = {
        name for part in nodes for name, value in syntax.assignments(part) or () if _is_viewed_as_complex(value)
    }
    found = []
    for part in syntax.of_type(ast.BinOp, nodes):
        if factors := _factors(part):
            is_complex = any(_is_viewed_as_complex(it) or getattr(it, "id", None) in complex_names for it in factors)
            found += [part] * is_complex
        elif isinstance(part.op, ast.Add | ast.Sub) and _factors(part.left) and _factors(part.right):
            found += [part] * _are_a_rotations(_factors(part.left), _factors(part.right))
    return found


def may_be_rope(function: FunctionType, definition: ast.FunctionDef) -> bool:
    """Noise schedules and geometry have such sums too."""
    text = f"{function.__qualname__} {ast.unparse(definition)}"
    return is_named_for_rope(text) or bool(
        TABLE_NAME.search(text) or re.search(r"att(n|ention)|head|\bq\b|quer", text, re.IGNORECASE)
    )


def _factors(node: ast.AST) -> list[ast.expr]:
    return [node.left, node.right] if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) else []


def _is_viewed_as_complex(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and syntax.last_name(node.func) == "view_as_complex"


def _trigonometry(node: ast.AST) -> str | None:
    text = ast.unparse(node)
    return "cos" if COS_NAME.search(text) else "sin" if SIN_NAME.search(text) else None


def _are_a_rotations(left: list[ast.expr], right: list[ast.expr]) -> bool:
    factors = left + right
    calls = (call for factor in factors for call in syntax.of_type(ast.Call, ast.walk(factor)))
    if any(SWAP_NAME.search(syntax.last_name(call.func)) for call in calls):
        return True
    if any({_trigonometry(a), _trigonometry(b)} == {"cos", "sin"} for a in left for b in right):
        return True
    return all(re.search(r"\[\.\.\., [01]\]$", ast.unparse(factor)) for factor in factors)


def cut_out(definition: ast.FunctionDef, function: FunctionType, call_for: Callable[[Cut], ast.Call | None]) -> None:
    """Replaces each rotation by the call that `call_for` gives for its widest cut."""
    code = function.__code__
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

    def cut_block(block: list[ast.stmt], following: list[ast.stmt]) -> None:
        for statement in list(block):
            if statement not in block:
                continue
            if isinstance(statement, ast.If | ast.With):
                after = block[block.index(statement) + 1 :] + following
                cut_block(statement.body, after)
                cut_block(getattr(statement, "orelse", []), after)
            elif isinstance(statement, ast.Assign | ast.Return):
                for core in syntax.of_type(ast.BinOp, syntax.own_nodes(statement)):
                    if core in cores and statement in block and core in syntax.own_nodes(statement):
                        cut_first(_cuts(block, statement, core, following, variables), block)

    def cut_first(cuts: Iterator[Cut], block: list[ast.stmt]) -> None:
        for cut in sorted(cuts, key=lambda cut: -len(cut.text())):
            is_shared = any(stored_names(step).intersection(code.co_cellvars) for step in cut.steps)
            if not is_shared and (call := call_for(cut)) is not None:
                block[:] = [statement for statement in block if statement not in cut.steps]
                syntax.replaced(cut.last, {cut.result: call}.get)  # type: ignore[arg-type]
                return

    if cores := sums_of_products(definition):
        cut_block(definition.body, [])


def _cuts(
    block: list[ast.stmt], statement: Any, core: ast.BinOp, following: list[ast.stmt], variables: set[str]
) -> Iterator[Cut]:
    place = block.index(statement)
    ends = [(place, node) for node in syntax.own_nodes(statement.value) if core in syntax.own_nodes(node)]
    later = itertools.takewhile(_is_simple, block[place + 1 : place + _MOST_STEPS])
    for end, step in enumerate(later, place + 1):
        values = step.value.elts if isinstance(step.value, ast.Tuple) else [step.value]  # type: ignore[attr-defined]
        ends += [(end, value) for value in values if value is not None]
    for start in range(place, max(place - _MOST_STEPS, -1), -1):
        if not _is_simple(block[start]):
            break
        for heads in sorted(loaded_names(block[start] if start < place else core) & variables):
            for end, result in ends:
                cut = _cut(block[start : end + 1], result, core, heads, variables)  # type: ignore[arg-type]
                if cut is not None and _leaves_no_trace(cut, block[end + 1 :] + following):
                    yield cut


def _cut(run: list[ast.stmt], result: ast.expr, core: ast.BinOp, heads: str, variables: set[str]) -> Cut | None:
    """The statements of the run that derive from the heads, if all that they need besides is one or two tables."""
    derived: set[str] = set()
    steps, others = [], []
    for step in run[:-1]:
        if heads in _values_read(step) or loaded_names(step) & derived:
            steps.append(step)
            derived |= stored_names(step)
        elif steps:
            others.append(step)
    parts: list[ast.AST] = [*steps, result]
    nodes = [node for part in parts for node in syntax.own_nodes(part)]
    if core not in nodes or parts[0] not in syntax.own_nodes(run[0]) or not loaded_names(result) & {heads, *derived}:
        return None
    products = [core] if _factors(core) else [core.left, core.right]
    if not all(loaded_names(product) & {heads, *derived} for product in products) or COS_NAME.search(heads):
        return None

    # A factor such as `self.cos[:length]` is the caller's to compute.
    factors = [factor for node in nodes for factor in _factors(node) if not loaded_names(factor) & {heads, *derived}]
    computed = [factor for factor in factors if _needs_more_than_a_table(factor, variables)]
    inside = {id(node) for factor in computed for node in ast.walk(factor)}
    methods = syntax.of_type(ast.Attribute, (call.func for call in syntax.of_type(ast.Call, nodes)))
    swaps = [it for it in methods if SWAP_NAME.search(it.attr) and getattr(it.value, "id", None) in variables]
    receivers = {ast.unparse(swap.value) for swap in swaps}
    inside |= {id(swap.value) for swap in swaps}
    tables: dict[str, ast.expr] = {ast.dump(factor): factor for factor in computed}
    assigned = {heads}
    for part in parts:
        for node in (node for node in syntax.own_nodes(part) if id(node) not in inside):
            if isinstance(node, ast.Name) and type(node.ctx) is ast.Load and node.id in variables - assigned:
                tables[node.id] = node
        assigned |= stored_names(part)
    inputs = {heads, *(name for table in tables.values() for name in loaded_names(table))}
    is_disturbed = any(stored_names(other) & (inputs | derived) for other in others)
    if (
        is_disturbed
        or len(receivers) > 1
        or receivers & {heads, *derived}
        or not 0 < len(tables) <= 2
        or not all(map(_is_plumbing, parts))
    ):
        return None
    cos_first = sorted(tables.values(), key=lambda table: _trigonometry(table) != "cos")
    return Cut(steps, run[-1], result, heads, cos_first, min(receivers, default=None), [swap.attr for swap in swaps])


def _needs_more_than_a_table(factor: ast.expr, variables: set[str]) -> bool:
    names = loaded_names(factor) & variables
    return len(names) > 1 or "self" in names or (isinstance(factor, ast.Call) and _trigonometry(factor) is not None)


def _leaves_no_trace(cut: Cut, following: list[ast.stmt]) -> bool:
    """Whether no other code reads a variable that the steps assign."""
    inside = set(syntax.own_nodes(cut.result))
    if any(core not in inside and cut.heads in loaded_names(core) for core in sums_of_products(cut.last)):
        return False  # it has just one channel of each pair
    names = syntax.of_type(ast.Name, (node for node in ast.walk(cut.last) if node not in inside))
    live = {name for step in cut.steps for name in stored_names(step)}
    if any(name.id in live for name in names if isinstance(name.ctx, ast.Load)):
        return False
    live -= stored_names(cut.last)
    for statement in following:
        mentions = syntax.of_type(ast.Name, ast.walk(statement))
        is_assignment = isinstance(statement, ast.Assign)
        if any(name.id in live for name in mentions if not (is_assignment and isinstance(name.ctx, ast.Store))):
            return False
        live -= stored_names(statement) if is_assignment else set()
    return True


def _is_simple(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign) and any(
        syntax.of_type(ast.Attribute, ast.walk(it)) for it in statement.targets
    ):
        return False
    is_scoped = any(syntax.is_scope(node) or isinstance(node, ast.comprehension) for node in ast.walk(statement))
    return isinstance(statement, ast.Assign | ast.Return) and not is_scoped and not syntax.may_write_in_place(statement)


def _is_plumbing(node: ast.AST) -> bool:
    called = (syntax.last_name(call.func) for call in syntax.of_type(ast.Call, ast.walk(node)))
    return all(_PLUMBING.fullmatch(name) or SWAP_NAME.search(name) for name in called)


def _values_read(node: ast.AST) -> set[str]:
    if isinstance(syntax.metadata_of(node), ast.Name):
        return set()
    own = {node.id} if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) else set()
    return own.union(*map(_values_read, ast.iter_child_nodes(node)))
