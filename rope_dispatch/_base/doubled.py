"""Refuses a cos and sin that hold each angle twice, as transformers' do. They would rotate twice as many channels."""

import torch
from torch import Tensor

from ..backends._torch import devices
from .checks import check_int
from .tracing import has_address, is_traced, may_be_transformed

_SAMPLED_ROWS = 16
# The kinds of call that have shown one column for each pair. Reading values makes the host wait, so it is done once.
_passed: set[object] = set()


def check_rotary_dim(rotary_dim: object, cos: Tensor) -> None:
    if check_int("rotary_dim", rotary_dim) != 2 * cos.shape[-1]:
        raise ValueError(
            f"rotary_dim must be twice the {cos.shape[-1]} columns of cos and sin, which have one for each pair, "
            f"got {rotary_dim}; of transformers' cos and sin, pass the first half"
        )


def refuse_doubled_columns(cos: Tensor, sin: Tensor, token_dims: tuple[int, ...], kind: object = None) -> bool:
    """Raises if the columns are doubled. Returns False if it could not tell, so that a later call must look again.

    Args:
        token_dims: The dimensions of cos and sin that count tokens.
        kind: A key for calls like this one. Once one of them has passed, the later ones are not read.
    """
    if is_traced() or may_be_transformed() or not (has_address(cos) and devices.has_values(cos)):
        return False
    tokens = torch.Size(cos.shape[dim] for dim in token_dims).numel()
    if kind in _passed or tokens < 2 or cos.shape[-1] % 2:
        return True
    if devices.is_capturing(cos.device):
        return False
    planes = [plane.detach().movedim(token_dims, tuple(range(len(token_dims)))) for plane in (cos, sin)]
    planes = [plane.reshape(tokens, -1, cos.shape[-1]) for plane in planes]
    # A few rows clear nearly every table, whatever its length.
    for cos_rows, sin_rows in ([plane[:_SAMPLED_ROWS] for plane in planes], planes):
        turning_tokens, in_halves, in_neighbours, in_all = _measure(cos_rows, sin_rows)
        if not (in_halves or in_neighbours):
            break
    else:
        if turning_tokens < 2:
            return False
        if not in_all or cos.shape[-1] == 2:  # no model turns all of its pairs alike
            raise _doubled_error(cos.shape[-1], bool(in_halves))
    if kind is not None:
        _passed.add(kind)
    return True


def _measure(cos: Tensor, sin: Tensor) -> list[int]:
    """How many tokens turn, and whether the columns repeat in halves, in neighbours, and throughout."""

    def repeats(first: slice, second: slice) -> Tensor:
        return (cos[..., first] == cos[..., second]).all() & (sin[..., first] == sin[..., second]).all()

    half = cos.shape[-1] // 2
    turning_tokens = (sin != 0).flatten(1).any(1).sum()
    in_halves = repeats(slice(half), slice(half, None))
    in_neighbours = repeats(slice(0, None, 2), slice(1, None, 2))
    return devices.read(torch.stack([turning_tokens, in_halves, in_neighbours, repeats(slice(1), slice(None))]))


def _doubled_error(columns: int, in_halves: bool) -> ValueError:
    cut, part = (f":{columns // 2}", "the first half") if in_halves else ("::2", "every second column")
    return ValueError(
        f"cos and sin hold each angle twice, as transformers' do, so {2 * columns} channels would rotate and not "
        f"{columns}; pass {part}, cos[..., {cut}] and sin[..., {cut}], or pass rotary_dim={2 * columns} "
        "if each column is a pair of its own"
    )
