"""The expressions of an attention method that matter to the results of its norms and rotations."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeGuard, TypeVar

Node = TypeVar("Node", bound=ast.AST)

# What code may ask of a norm's result without needing its values.
METADATA = frozenset(("shape", "ndim", "dtype", "device"))


class Vocabulary(NamedTuple):
    """What the names in one method stand for."""

    owner: str  # the attention module
    rotations: frozenset[str]  # the rotation functions
    pair_rotations: frozenset[str]  # those of them that take both q and k
    torch: str | None  # the torch module
    norms: frozenset[str] = frozenset()  # the owner's attributes that are norms

    def norm_attribute(self, node: ast.AST) -> str | None:
        """For `owner.attribute(x)`, if that is a norm."""
        attribute = called_attribute(node, self.owner)
        return attribute if attribute in self.norms else None

    def is_rotation(self, node: ast.AST) -> TypeGuard[ast.Call]:
        return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in self.rotations

    def rotated_count(self, rotation: ast.Call) -> int:
        assert isinstance(rotation.func, ast.Name)
        return 2 if rotation.func.id in self.pair_rotations else 1

    def rotation_in_place(self, statement: ast.AST) -> tuple[str, ast.expr, ast.Call] | None:
        """The x, the index and the call of `x[:, n:] = rotate(x[:, n:], ...)`."""
        match statement:
            case ast.Assign([ast.Subscript(ast.Name(name), index) as target], ast.Call(args=[part, *_]) as call):
                is_same_part = sliced(part) is not None and ast.unparse(part) == ast.unparse(target)
                has_calls = of_type(ast.Call, ast.walk(index))
                if is_same_part and not has_calls and self.is_rotation(call) and self.rotated_count(call) == 1:
                    return name, index, call
        return None

    def unpacked_results(self, statement: ast.AST) -> list[str] | None:
        """The variables that get the results in `q, k = rotate(q, k, ...)`."""
        match statement:
            case ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], call) if self.is_rotation(call):
                return [q, k] if self.rotated_count(call) == 2 and q != k else None
        return None

    def is_setting(self, node: ast.expr) -> bool:
        """Whether the expression depends on the owner's attributes alone, as `self.config.clip is not None` does."""
        match node:
            case ast.Attribute(value):
                return (isinstance(value, ast.Name) and value.id == self.owner) or self.is_setting(value)
            case ast.Compare(value, _, [ast.Constant()]) | ast.UnaryOp(ast.Not(), value):
                return self.is_setting(value)
            case ast.BoolOp(_, values):
                return all(map(self.is_setting, values))
        return False

    def joined(self, node: ast.AST) -> list[ast.expr] | None:
        """The parts of `torch.cat([a, b], dim=1)`."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(self.torch), "cat"), [ast.List(parts) | ast.Tuple(parts), *rest]):
                options = ", ".join(map(ast.unparse, (*rest, *node.keywords)))
                if re.fullmatch(r"(dim=)?-?\d+", options) and not of_type(ast.Starred, parts):
                    return parts
        return None


def called_attribute(node: ast.AST, owner: str) -> str | None:
    """The attribute of `owner.attribute(x)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), attribute), [argument], []) if name == owner:
            return None if isinstance(argument, ast.Starred) else attribute
    return None


def transposed(node: ast.AST) -> ast.expr | None:
    """The x of `x.transpose(1, 2)`, for any two of the axes before the channels."""
    match node:
        case ast.Call(ast.Attribute(value, "transpose"), [ast.Constant(0 | 1 | 2), ast.Constant(0 | 1 | 2)], []):
            return value
    return None


def rearranged(node: ast.AST) -> ast.expr | None:
    """The x of a transposition, and of `x.view(...)`, `x.reshape(...)`, `x.unflatten(...)` and `x.to(dtype)`."""
    match node:
        case ast.Call(ast.Attribute(value, "view" | "reshape" | "unflatten"), _, []):
            return value
        case ast.Call(ast.Attribute(value, "to"), [], [ast.keyword("dtype")]):
            return value
        case ast.Call(ast.Attribute(value, "to"), [ast.Attribute(attr="dtype") | ast.Name("dtype")], []):
            return value
    return transposed(node)


def sliced(node: ast.AST) -> ast.expr | None:
    """The x of `x[:, a:b]` and of `x[..., a:b]`."""
    match node:
        case ast.Subscript(value, ast.Tuple([first, *rest]), ast.Load()):
            is_ellipsis = isinstance(first, ast.Constant) and first.value is ...
            if (is_ellipsis or isinstance(first, ast.Slice)) and of_type(ast.Slice, rest) == rest:
                return value
    return None


def assignments(statement: ast.AST) -> list[tuple[str, ast.expr]] | None:
    """The names and values of `a = x` and of `a, b = x, y`."""
    match statement:
        case ast.Assign([ast.Name(name)], value):
            return [(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            names = [target.id for target in of_type(ast.Name, targets)]
            if len(names) == len(values) and not of_type(ast.Starred, values):
                return list(zip(names, values, strict=True))
    return None


def may_write_in_place(statement: ast.AST) -> bool:
    for node in () if is_scope(statement) else own_nodes(statement):
        match node:
            case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.keyword("out" | "inplace"):
                return True
            case ast.Call(ast.Attribute(attr=name)) if name.endswith("_") and not name.endswith("__"):
                return True
    return False


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, in the order of the source, and without entering functions that are defined inside."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not is_scope(child):
            yield from own_nodes(child)


def of_type(cls: type[Node], nodes: Iterable[ast.AST]) -> list[Node]:
    return [node for node in nodes if isinstance(node, cls)]


def is_scope(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef)
