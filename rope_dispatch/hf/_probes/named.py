"""Recognises a rotation function by running it beside each call of ours that could replace it."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from ..._base.checks import STYLES
from .._common.findings import Columns, LayoutKey, Parameters, UnprovenError, Variant
from .._common.functions import parameters_of
from .._run.named_call import NamedCall
from .isolation import isolated, seeded

# A layout of q, and the leading axes of the tables beside it.
_SHAPES = (*itertools.product(("bhsd", "bshd"), ("bs", "1s", "s")), ("thd", "s"))
_OPTIONS = "unsqueeze_dim", "position_ids"
_UNSQUEEZE_DIMS = (0, 1, 2, -2)


class _Case(NamedTuple):
    """A call. Its sizes all differ, so that only the right axes broadcast."""

    layout: str
    table_axes: str
    unsqueeze_dim: int | None
    batch: int = 2
    sequence: int = 5
    table_sequence: int = 5
    pairs: int = 6
    unrotated: int = 0
    q_dtype: torch.dtype = torch.float32
    k_dtype: torch.dtype | None = torch.float32  # None leaves k out
    table_dtype: torch.dtype = torch.float32
    passes_position_ids: bool = False

    @property
    def key(self) -> LayoutKey:
        return self.unsqueeze_dim, len(self.layout), self.table_axes


def recognise(function: Callable[..., Any]) -> Variant:
    """Raises `UnprovenError` with the rest of a sentence that starts with the function's name."""
    parameters = _read_parameters(function)
    with isolated():
        variant, case = _find_rotation(function, parameters)
        variant = _with_options(function, variant, case)
        if _result(function, variant, case._replace(table_sequence=case.sequence - 2)) is not None:
            raise UnprovenError("rotates only some of the tokens")
        dims = {case.unsqueeze_dim, *(_UNSQUEEZE_DIMS if "unsqueeze_dim" in parameters.in_order else ())}
        cases = [_Case(layout, axes, dim) for layout, axes in _SHAPES for dim in dims]
        layouts = {trial.key: trial.layout for trial in cases if _always_agrees(function, variant, trial)}
    if case.key not in layouts:
        raise UnprovenError("is a rotation for some sizes or dtypes, but not for all")
    return variant._replace(layouts=layouts)


def _read_parameters(function: Callable[..., Any]) -> Parameters:
    signature = parameters_of(function)
    names = [name for name, parameter in signature.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    complex_tables = [name for name in names if name.startswith("freqs")]
    tables = ["cos", "sin"] if {"cos", "sin"} <= set(names) else complex_tables[:1]
    activations = list(itertools.takewhile(lambda name: name not in tables, names))
    others = [signature[name] for name in names if name not in activations + tables]
    are_known = all(other.name in _OPTIONS and other.default is not other.empty for other in others)
    if not tables or len(activations) not in (1, 2) or not are_known:
        raise UnprovenError(f"takes ({', '.join(signature)}), and not just one or two tensors and their angles")
    q, k = [*activations, None][:2]
    cos, sin = [*tables, None][:2]
    default = signature["unsqueeze_dim"].default if "unsqueeze_dim" in names else None
    return Parameters(tuple(names), str(q), k, str(cos), sin, default)


def _find_rotation(function: Callable[..., Any], parameters: Parameters) -> tuple[Variant, _Case]:
    kinds = [columns for columns in get_args(Columns) if (columns == "complex") == (parameters.sin is None)]
    runs = False
    for (layout, axes), columns in itertools.product(_SHAPES, kinds):
        case = _Case(layout, axes, parameters.default_unsqueeze_dim)
        variants = [
            Variant(parameters, columns, style, negates_sin, {}, takes_q_alone=parameters.k is None)
            for negates_sin in (False, True)
            for style in STYLES
        ]
        if _result(function, variants[0], case) is not None:
            runs = True
            for variant in variants:
                if _agrees(function, variant, case):
                    return variant, case
    raise UnprovenError("computes no rotation that rope_dispatch has" if runs else "fails on small CPU tensors")


def _with_options(function: Callable[..., Any], variant: Variant, case: _Case) -> Variant:
    """Turns on each option that the function is seen to have."""
    wider = case._replace(unrotated=4)
    trials: list[tuple[dict[str, Any], _Case]] = [
        ({"partial": "leading"}, wider),
        ({"partial": "trailing"}, wider),
        ({"promotes": True}, case._replace(q_dtype=torch.bfloat16, k_dtype=torch.bfloat16)),
        ({"takes_q_alone": True}, case._replace(k_dtype=None)),
        ({"ignores_position_ids": True}, case._replace(passes_position_ids=True)),
    ]
    for option, trial in trials:
        if _agrees(function, variant._replace(**option), trial):
            variant = variant._replace(**option)
    return variant


def _always_agrees(function: Callable[..., Any], variant: Variant, case: _Case) -> bool:
    wider = case._replace(unrotated=10 if variant.partial else 0)
    half = wider._replace(q_dtype=torch.bfloat16, k_dtype=torch.bfloat16)
    trials = [
        case,
        wider._replace(sequence=9, table_sequence=9, pairs=32),
        wider._replace(batch=2 if case.table_axes == "bs" else 1, sequence=1, table_sequence=1, pairs=64),
        half,
        half._replace(table_dtype=torch.bfloat16),
        wider._replace(table_dtype=torch.bfloat16),
    ]
    if variant.promotes:
        trials.append(wider._replace(k_dtype=torch.bfloat16))
    return all(_agrees(function, variant, trial) for trial in trials)


def _agrees(function: Callable[..., Any], variant: Variant, case: _Case) -> bool:
    def rotate(**arguments: Any) -> Any:
        return NamedCall(variant._replace(layouts={case.key: case.layout})).rotate(None, None, (), arguments)

    theirs = _result(function, variant, case)
    if theirs is None:
        return False
    ours = _result(rotate, variant, case)
    if ours is None or [(a.shape, a.dtype) for a in ours] != [(b.shape, b.dtype) for b in theirs]:
        return False
    # transformers rounds each product, and we round once. Neither a product nor a sum exceeds 1.
    dtypes = case.q_dtype, case.k_dtype or torch.float32, case.table_dtype
    tolerance = 4 * max(torch.finfo(dtype).eps for dtype in dtypes)
    return all(torch.allclose(a, b, rtol=0, atol=tolerance) for a, b in zip(ours, theirs, strict=True))


def _result(function: Callable[..., Any], variant: Variant, case: _Case) -> list[Tensor] | None:
    """The outputs, then the inputs and their gradients, or None if the function refuses the call."""
    names, generator = variant.parameters, seeded()
    activations = {names.q: _activation(generator, case, 3, case.q_dtype)}
    if names.k is not None and case.k_dtype is not None:
        activations[names.k] = _activation(generator, case, 7, case.k_dtype)
    arguments: dict[str, Any] = activations | _tables(generator, variant, case)
    if case.unsqueeze_dim != names.default_unsqueeze_dim:
        arguments["unsqueeze_dim"] = case.unsqueeze_dim
    if case.passes_position_ids:
        arguments["position_ids"] = torch.randint(case.sequence, (case.batch, case.sequence), generator=generator)
    try:
        returned = function(**arguments)
        outputs = [returned] if len(activations) == 1 else list(returned)
        weights = [_uniform(generator, *output.shape).to(output.dtype) for output in outputs]
        inputs = list(activations.values())
        return [*outputs, *inputs, *torch.autograd.grad(outputs, inputs, weights)]
    except Exception:  # model code may raise anything at shapes that it never meets
        return None


def _uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return 1.4 * torch.rand(shape, dtype=torch.float32, generator=generator) - 0.7


def _activation(generator: torch.Generator, case: _Case, heads: int, dtype: torch.dtype) -> Tensor:
    width = 2 * case.pairs + case.unrotated
    sizes = {"b": case.batch, "s": case.sequence, "t": case.sequence, "h": heads, "d": width}
    return _uniform(generator, *(sizes[letter] for letter in case.layout)).to(dtype).requires_grad_()


def _tables(generator: torch.Generator, variant: Variant, case: _Case) -> dict[str, Tensor]:
    """No two entries are alike, so that a result shows which columns the function reads."""
    names = variant.parameters
    sizes = {"b": case.batch, "1": 1, "s": case.table_sequence}
    columns = case.pairs if variant.columns in ("single", "complex") else 2 * case.pairs
    cos, sin = (_uniform(generator, *(sizes[axis] for axis in case.table_axes), columns) for _ in "cs")
    if names.sin is None:
        return {names.cos: torch.complex(cos, sin)}
    return {names.cos: cos.to(case.table_dtype), names.sin: sin.to(case.table_dtype)}
