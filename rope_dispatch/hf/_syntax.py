"""The expressions of an attention method that matter to a norm's result on its way to the rotation."""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeGuard

# What code may ask of a norm's result without needing its values.
METADATA = frozenset(("shape", "ndim", "dtype", "device"))
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Vocabulary(NamedTuple):
    """What the names in one method stand for."""

    owner: str  # the attention module
    rotations: Mapping[str, int]  # the rotation functions that can run a norm, and how many tensors each rotates
    torch: str | None = None  # the torch module, if its `cat` may join streams of tokens before a rotation

    def norm_attribute(self, node: ast.AST) -> str | None:
        """For `owner.attribute(x)`, which may be a norm."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(self.owner), attribute), [argument], []):
                return None if isinstance(argument, ast.Starred) else attribute
        return None

    def is_rotation(self, node: ast.AST) -> TypeGuard[ast.Call]:
        return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in self.rotations

    def joined(self, node: ast.AST) -> list[ast.expr] | None:
        """The parts of `torch.cat([a, b], dim=1)`."""
        match node:
            case ast.Call(
                ast.Attribute(ast.Name(self.torch), "cat"), [ast.List(parts) | ast.Tuple(parts), *rest], named
            ):
                is_plain = not any(isinstance(it, ast.Starred) for it in parts)
                dims = [*rest, *(it.value for it in named if it.arg == "dim")]
                if is_plain and len(dims) == len(rest) + len(named) == 1 and isinstance(dims[0], ast.Constant):
                    return parts
        return None


def transposed(node: ast.AST) -> ast.expr | None:
    """The x of `x.transpose(1, 2)`, for any two of the axes before the channels."""
    match node:
        case ast.Call(ast.Attribute(value, "transpose"), [ast.Constant(0 | 1 | 2), ast.Constant(0 | 1 | 2)], []):
            return value
    return None


def sliced(node: ast.AST) -> ast.expr | None:
    """The x of `x[:, a:b]`, which keeps whole heads."""
    match node:
        case ast.Subscript(value, ast.Tuple(parts), ast.Load()) if len(parts) <= 3:
            return value if all(isinstance(it, ast.Slice) for it in parts) else None
    return None


def assignments(statement: ast.AST) -> list[tuple[str, ast.expr]] | None:
    """The names and values of `a = x` and of `a, b = x, y`."""
    match statement:
        case ast.Assign([ast.Name(name)], value):
            return [(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            names = [it.id for it in targets if isinstance(it, ast.Name)]
            if len(names) == len(values) and not any(isinstance(it, ast.Starred) for it in values):
                return list(zip(names, values, strict=True))
    return None


def may_write_in_place(statement: ast.AST) -> bool:
    for node in own_nodes(statement):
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


def is_scope(node: ast.AST) -> bool:
    return isinstance(node, _SCOPES)
