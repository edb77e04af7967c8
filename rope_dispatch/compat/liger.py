"""Calls of `liger_kernel.transformers.rope`."""

from torch import Tensor

from .._base.checks import check_int
from .._base.options import own_angles
from .._ops import APPLY_COS_SIN
from .._ops.call import OWN_ANGLES
from ._shared import bridge
from ._shared.arguments import check_dims, require_tensor, shape_of, without_gradient
from ._shared.originals import other_names_from
from ._shared.replay import replayed

__all__ = ["liger_rotary_pos_emb"]
__getattr__ = other_names_from(__name__, "liger_kernel.transformers.rope")


@replayed("q", "k")
def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return q and k rotated, as new tensors. It is differentiable in those two.

    Args:
        q, k: `[B, heads, S, head_dim]`. If they differ in dtype, each takes a launch.
        cos, sin: `[B or 1, S, width]` or `[S, width]`, of which the first rotary_dim / 2 columns are read.
        position_ids: Has no effect.
        unsqueeze_dim: Where cos and sin have an axis of size 1, if they have four. It never changes q's layout.
        rotary_dim: The channels that rotate, j with j + rotary_dim / 2. It defaults to the width of cos.
    """
    shape = check_dims("q", q, "batch", "heads", "sequence", "head_dim")
    require_tensor("k", k)
    if not (angles := shape_of("cos", cos)) or shape_of("sin", sin) != angles:
        raise ValueError(f"cos and sin must both be [batch, sequence, width], got {list(angles)} and {list(sin.shape)}")
    if rotary_dim is None:
        pairs = min(angles[-1], shape[3]) // 2
    else:
        pairs = check_int("rotary_dim", rotary_dim, minimum=2) // 2
        if rotary_dim % 2 or rotary_dim > shape[3] or pairs > angles[-1]:
            raise ValueError(
                f"rotary_dim must be even, and at most q's {shape[3]} channels and twice cos's {angles[-1]} columns, "
                f"got {rotary_dim}"
            )
    table = own_angles(_plane(cos, pairs, unsqueeze_dim), _plane(sin, pairs, unsqueeze_dim), "half", 2 * pairs)
    if q.dtype is k.dtype:
        return _rotate({}, q, k, table)
    return _rotate({}, q, None, table)[0], _rotate({"q": "k"}, k, None, table)[0]


def _plane(plane: Tensor, pairs: int, unsqueeze_dim: int) -> Tensor:
    plane = without_gradient(plane)
    if plane.ndim == 4 and plane.shape[unsqueeze_dim] == 1:
        plane = plane.squeeze(unsqueeze_dim)
    return plane[..., :pairs]


def _rotate(names: bridge.Names, q: Tensor, k: Tensor | None, table: bridge.Group) -> tuple[Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor] = bridge.run(names, APPLY_COS_SIN, (q, k), table, OWN_ANGLES, layout="bhsd")
    return outputs
