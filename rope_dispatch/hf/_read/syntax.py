"""The expressions of an attention method that matter to the results of its norms and rotations."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeGuard, TypeVar

Node = TypeVar("Node", bound=ast.AST)

# What code may ask of a norm's result without needing its values.
METADATA = frozenset(("shape", "ndim", "dtype", "device"))


class Site(NamedTuple):
    """What marks a call as a rotation."""

    index: int  # type: ignore[assignment]  # among the calls that were proven for the method
    count: int  # type: ignore[assignment]  # 2 if it takes and returns q and k, and 1 for one tensor


def mark_rotation(call: ast.Call, site: Site) -> None:
    vars(call)["site"] = site  # a copy of the tree keeps it


def site_of(rotation: ast.Call) -> Site:
    site: Site = vars(rotation)["site"]
    return site


def is_rotation(node: ast.AST) -> TypeGuard[ast.Call]:
    return "site" in vars(node)


def rotations_in(node: ast.AST) -> list[ast.Call]:
    return list(filter(is_rotation, own_nodes(node)))


def rotated_count(rotation: ast.Call) -> int:
    return site_of(rotation).count


def guard(test: ast.expr, body: list[ast.stmt], statement: ast.stmt) -> ast.If:
    """Chooses between a callee's body and the statement that calls it, which gets no deferred result."""
    branch = ast.If(test, body, [statement])
    vars(branch)["is_guard"] = True
    return branch


def is_guard(node: ast.AST) -> bool:
    return "is_guard" in vars(node)


class Vocabulary(NamedTuple):
    """What the names in one method stand for."""

    owner: str  # the attention module
    torch: str | None  # the torch module
    norms: frozenset[str] = frozenset()  # the paths from the owner to its norms, and "name()" for a function

    def norm_attribute(self, node: ast.AST) -> str | None:
        """For `owner.attribute(x)` and `function(x)`, if that is a norm."""
        attribute = called_attribute(node, self.owner) or called_function(node)
        return attribute if attribute in self.norms else None

    def rotation_in_place(self, statement: ast.AST) -> tuple[str, ast.expr, ast.Call] | None:
        """The x, the index and the call of `x[:, n:] = rotate(x[:, n:], ...)`."""
        match statement:
            case ast.Assign([ast.Subscript(ast.Name(name), index) as target], ast.Call(args=[part, *_]) as call):
                is_same_part = sliced(part) is not None and ast.unparse(part) == ast.unparse(target)
                has_calls = of_type(ast.Call, ast.walk(index))
                if is_same_part and not has_calls and is_rotation(call) and rotated_count(call) == 1:
                    return name, index, call
        return None

    def unpacked_results(self, statement: ast.AST) -> list[str] | None:
        """The variables that get the results in `q, k = rotate(q, k, ...)`."""
        match statement:
            case ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], call) if is_rotation(call):
                return [q, k] if rotated_count(call) == 2 and q != k else None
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
    """The "a" of `owner.a(x)`, and the "a.b" of `owner.a.b(x)`."""
    match node:
        case ast.Call(function, [argument], []) if not isinstance(argument, ast.Starred):
            return path_from(owner, function) or None
    return None


def called_function(node: ast.AST) -> str | None:
    """The "name()" of `name(x)`."""
    match node:
        case ast.Call(ast.Name(name), [argument], []) if not isinstance(argument, ast.Starred):
            return f"{name}()"
    return None


def path_from(owner: str, node: ast.AST) -> str | None:
    """The "a.b" of `owner.a.b`, and "" for the owner itself."""
    if isinstance(node, ast.Attribute) and (path := path_from(owner, node.value)) is not None:
        return f"{path}.{node.attr}".lstrip(".")
    return "" if isinstance(node, ast.Name) and node.id == owner else None


def last_name(node: ast.AST) -> str:
    """The b of `b` and of `a.b`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def rebinds_its_arguments(statement: ast.stmt, call: ast.Call) -> bool:
    """As `q, k = f(q, k, ...)` and `x = f(x, ...)` do."""
    if isinstance(statement, ast.Assign) and statement.value is call and len(statement.targets) == 1:
        targets = getattr(statement.targets[0], "elts", statement.targets)
        names = [name.id for name in of_type(ast.Name, targets)]
        return len(names) == len(targets) and names == [getattr(it, "id", None) for it in call.args[: len(names)]]
    return any(
        value is call and name == getattr(call.args[0], "id", None)
        for name, value in assignments(statement) or ()
        if call.args
    )


def unpacked_count(statement: ast.stmt, call: ast.Call) -> int:
    """The 3 of `a, b, c = call(...)`, and 1 if the result is not unpacked."""
    is_assigned = isinstance(statement, ast.Assign) and statement.value is call
    return len(getattr(statement.targets[0], "elts", [call])) if is_assigned else 1  # type: ignore[attr-defined]


def metadata_of(node: ast.AST) -> ast.expr | None:
    """The x of `x.shape`, `x.size(1)` and the like."""
    match node:
        case ast.Attribute(value, attribute, ast.Load()) if attribute in METADATA:
            return value
        case ast.Call(ast.Attribute(value, "size" | "dim"), [] | [ast.Constant() | ast.UnaryOp(_, ast.Constant())], []):
            return value
    return None


def reads_only_metadata(definition: ast.FunctionDef, name: str) -> bool:
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    mentions = {node for node in of_type(ast.Name, nodes) if node.id == name}
    return bool(mentions) and mentions <= set(map(metadata_of, nodes))


def cast(node: ast.AST) -> ast.expr | None:
    """The x of `x.to(dtype)`, `x.to(y)`, `x.to(y.device, y.dtype)` and `x.type_as(y)`."""
    match node:
        case ast.Call(ast.Attribute(value, "to"), [], [ast.keyword("dtype")]):
            return value
        case ast.Call(ast.Attribute(value, "to"), [ast.Attribute(attr="dtype") | ast.Name()], []):
            return value
        case ast.Call(ast.Attribute(value, "to"), [ast.Attribute(attr="device"), ast.Attribute(attr="dtype")], []):
            return value
        case ast.Call(ast.Attribute(value, "type_as"), [ast.Name()], []):
            return value
    return None


def arguments_read(call: ast.Call) -> list[ast.expr]:
    """Of a method of a tensor. `type_as` needs no values."""
    return [] if last_name(call.func) == "type_as" else call.args + [keyword.value for keyword in call.keywords]


def transposed(node: ast.AST) -> ast.expr | None:
    """The x of `x.transpose(1, 2)`, for any two of the axes before the channels."""
    match node:
        case ast.Call(ast.Attribute(value, "transpose"), [ast.Constant(0 | 1 | 2), ast.Constant(0 | 1 | 2)], []):
            return value
    return None


def rearranged(node: ast.AST) -> ast.expr | None:
    """The x of a transposition, of a cast, and of `x.view(...)`, `x.reshape(...)` and `x.unflatten(...)`."""
    match node:
        case ast.Call(ast.Attribute(value, "view" | "reshape" | "unflatten"), _, []):
            return value
    return transposed(node) or cast(node)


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


def calls_in_header(statement: ast.AST) -> list[ast.Call]:
    """Inner ones first, and without those of the statements that it holds."""
    children = (
        child for child in ast.iter_child_nodes(statement) if not (is_scope(child) or isinstance(child, ast.stmt))
    )
    return [call for child in children for call in calls_in_header(child)] + of_type(ast.Call, [statement])


def called_names(definition: ast.FunctionDef) -> set[str]:
    return {last_name(call.func) for call in of_type(ast.Call, own_nodes(definition))}


def loaded_names(node: ast.AST) -> set[str]:
    return {name.id for name in of_type(ast.Name, ast.walk(node)) if isinstance(name.ctx, ast.Load)}


def stored_names(node: ast.AST) -> set[str]:
    return {name.id for name in of_type(ast.Name, ast.walk(node)) if not isinstance(name.ctx, ast.Load)}


def replaced(node: Node, replacement: Callable[[ast.AST], ast.AST | None]) -> Node:
    """Changes the tree in place, wherever `replacement` gives a node."""

    class Replacer(ast.NodeTransformer):
        def visit(self, part: ast.AST) -> ast.AST:
            new = replacement(part)
            return self.generic_visit(part) if new is None else ast.copy_location(new, part)

    Replacer().generic_visit(node)
    return node


def of_type(cls: type[Node], nodes: Iterable[ast.AST]) -> list[Node]:
    return [node for node in nodes if isinstance(node, cls)]


def is_scope(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef)
