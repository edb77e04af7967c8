"""The table of rotation angles."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from typing_extensions import Self

from ._base.checks import FLOAT_DTYPES, check_hadamard, check_style, check_table, check_tensor
from ._base.doubled import check_rotary_dim, refuse_doubled_columns
from ._base.shared_parameters import ModuleWithSharedParameters
from ._config.arguments import axial_spec, built_spec, check_axes
from ._config.fields import check_positive
from ._config.formulas.angles import TableSpec, checked_frequencies, cos_and_sin, fixed_point_turns
from ._config.formulas.axes import restarts_on_each_axis
from ._config.formulas.scaling import Spectrum
from ._config.limits import MAX_POSITIONS, check_length
from ._config.read import configured_spec


class RopeTable(ModuleWithSharedParameters):
    """The cos and sin of each pair's angle at each position, and which channels pair up.

    Most tables come from `build` or `from_config`. The constructor wraps a cos and sin that you already have.

    It follows `.to(device)`, and keeps its dtype through casts. Only angles that are an `nn.Parameter` are trained,
    and saved in a `state_dict`. A table built with `stored=False` has no rows: its `cos` and `sin` are None, and the
    kernel computes each angle.

    Args:
        cos, sin: `[max_positions, rotary_dim / 2]`. They are used as they are, without a copy. Doubled columns
            raise, so of transformers' pass the first half.
        style: "half" pairs channel j with j + rotary_dim / 2. "interleaved" pairs 2j with 2j + 1.
            "interleaved_to_half" reads pairs as the second and writes them as the first.
        axes: For M-RoPE, the position axis that each pair reads: `rotary_dim / 2` ints, counted from 0.
        rotary_dim: Twice the columns of cos and sin. Stating it skips the check for doubled columns.

    Attributes:
        cos, sin, style: As above.
        attention_factor: A factor from the scaling, which the rotation already includes.
        softmax_scale_factor: Multiply your attention's softmax scale by it. Only DeepSeek's kind of YaRN changes it.

    Raises:
        TypeError, ValueError: An argument has the wrong type, dtype, shape or value, or the columns are doubled.

    Example:
        >>> angles = torch.outer(torch.arange(128.0), torch.tensor([1.0, 0.1, 0.01]))
        >>> rd.RopeTable(angles.cos(), angles.sin())
        RopeTable(rotary_dim=6, max_positions=128, style='half')
    """

    # Both are None in a table without rows. They are typed as in the usual table, so that its users need no checks.
    cos: Tensor
    sin: Tensor
    # Defaults on the class, since a stored table may lack them.
    _frequencies: Tensor | None = None
    _turns: Tensor | None = None  # set if the kernel computes the angles
    _max_positions = 0  # of such a table
    _axes: tuple[int, ...] | None = None
    _axis_masks: Tensor | None = None  # [axes, pairs]: which pairs read each axis
    _is_axial: bool | None = None
    _hadamard: int | None = None
    _rotates_end = False  # whether the model rotates the last channels of a head
    _front_rotating_width = 0  # heads of this width rotate their first channels all the same
    _refused_heads: tuple[int, str] | None = None  # a width that has no default offset, and the message for it

    def __init__(
        self,
        cos: Tensor,
        sin: Tensor,
        *,
        style: str = "half",
        axes: Sequence[int] | None = None,
        rotary_dim: int | None = None,
    ) -> None:
        check_table(cos, sin, style)
        if rotary_dim is not None:
            check_rotary_dim(rotary_dim, cos)
        elif axes is None:  # axes of equal widths have equal columns
            refuse_doubled_columns(cos, sin, (0,), None if cos.is_cpu else (cos.shape, cos.dtype, cos.device))
        self._set_up(cos, sin, style, axes)

    def _set_up(self, cos: Tensor | None, sin: Tensor | None, style: str, axes: Sequence[int] | None) -> None:
        super().__init__()
        for name, plane in (("cos", cos), ("sin", sin)):
            if isinstance(plane, nn.Parameter):
                self.register_parameter(name, plane)
            else:  # not a buffer: loaders leave those uninitialised, and mixed precision rounds them
                object.__setattr__(self, name, plane)
        self.style = style
        self.axes = axes
        self.attention_factor = 1.0
        self.softmax_scale_factor = 1.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 2 does not register parameters, and does not mark an axial table."""
        super().__setstate__(state)
        for name in ("cos", "sin"):
            if isinstance(state.get(name), nn.Parameter):
                setattr(self, name, state[name])
        self._is_axial = self._is_axial or restarts_on_each_axis(self._frequencies, self._axes)

    def _group(self) -> tuple[Any, ...]:
        """The fields of a `TableGroup`. They are read at each call, as users and FSDP may replace any of them."""
        if (cos := self.cos) is None:
            computed = self._turns, self._max_positions, self.attention_factor
            return None, None, self.style, self._axis_masks, *computed, self._is_axial, None, None, self._hadamard
        if self._is_axial or self._hadamard:
            rest = None, None, None, self._is_axial, None, None, self._hadamard
            return cos, self.sin, self.style, self._axis_masks, *rest
        return cos, self.sin, self.style, self._axis_masks

    def _offset_for(self, width: int) -> int:
        """For a table that `_rotates_end`: the first rotating channel of a head."""
        if self._refused_heads is not None and width == self._refused_heads[0]:
            raise ValueError(self._refused_heads[1])
        return 0 if width == self._front_rotating_width else max(0, width - self.rotary_dim)

    def _offset_in(self, *heads: object) -> int:
        """`_offset_for` the heads of a call's q and k. It skips what is not a tensor, which validation refuses."""
        widths = [tensor.shape[-1] for tensor in heads if isinstance(tensor, Tensor) and tensor.ndim]
        if len(widths) == 2 and self._offset_for(widths[0]) != self._offset_for(widths[1]):
            raise ValueError(
                f"this model rotates the end of each head, but q and k have heads of {widths[0]} and {widths[1]} "
                "channels; rotate each in a call of its own, or pass rotary_offset"
            )
        return self._offset_for(widths[0]) if widths else 0

    @property
    def _by_pair(self) -> Tensor:
        """A tensor on the table's device, with a column for each pair."""
        return self.cos if self._turns is None else self._turns

    @property
    def frequencies(self) -> Tensor | None:
        """A copy of each pair's radians for each position, in float64. None if the table wraps cos and sin."""
        if self._frequencies is None:
            return None
        device = self._by_pair.device
        return self._frequencies.to(device if device.type == "cuda" else "cpu", copy=True)  # others may lack float64

    @property
    def axes(self) -> tuple[int, ...] | None:
        """The position axis that each pair reads, or None if a token has one position."""
        return self._axes

    @axes.setter
    def axes(self, axes: Sequence[int] | None) -> None:
        self._axes, self._axis_masks = check_axes(axes, self._by_pair.shape[1]), None
        self._is_axial = restarts_on_each_axis(self._frequencies, self._axes)
        if self._axes is not None:
            self._make_masks(self._axes, max(self._axes) + 1)

    def _make_masks(self, axes: Sequence[int], axis_count: int) -> None:
        masks = [[axis == wanted for wanted in axes] for axis in range(axis_count)]
        with torch.inference_mode(False):
            self._axis_masks = torch.tensor(masks, dtype=torch.uint8, device=self._by_pair.device)

    @property
    def rotary_dim(self) -> int:
        """How many channels of a head rotate."""
        return 2 * self._by_pair.shape[1]

    @property
    def max_positions(self) -> int:
        """Integer positions run from 0 to one less than this."""
        return self.cos.shape[0] if self._turns is None else self._max_positions

    @property
    def hadamard(self) -> int:
        """The size that `with_hadamard` was given, or 0."""
        return self._hadamard or 0

    def with_hadamard(self, size: int) -> Self:
        """Make a table that also spreads the outliers of q and k over their channels.

        Each run of `size` channels of a head is multiplied by Sylvester's Hadamard matrix over `sqrt(size)`, as the
        last step before quantising. The matrix is orthogonal, so attention's scores stay the same.

        Args:
            size: A power of two, from 2 to 256, that divides the heads.

        Returns:
            A new table with the same angles, which are not copied. This one is unchanged.

        Raises:
            TypeError, ValueError: `size` is not such a power of two. The call that takes the table checks the heads.

        Example:
            >>> rd.RopeTable.build(64, max_positions=128).with_hadamard(64)
            RopeTable(rotary_dim=64, max_positions=128, style='half', hadamard=64)
        """
        table = type(self).__new__(type(self))
        nn.Module.__init__(table)  # hooks and the dictionary of parameters are each module's own
        vars(table).update({name: value for name, value in vars(self).items() if name not in vars(table)})
        for name, parameter in self.named_parameters(recurse=False, remove_duplicate=False):
            table.register_parameter(name, parameter)
        table._hadamard = check_hadamard(size)
        return table

    @classmethod
    def build(
        cls,
        rotary_dim: int,
        max_positions: int,
        *,
        theta: float | None = None,
        scaling: Mapping[str, Any] | None = None,
        style: str = "half",
        axes: Sequence[int] | None = None,
        stored: bool = True,
        device: torch.device | str | int | None = None,
    ) -> Self:
        """Make a table in which pair j turns by `theta ** (-2j / rotary_dim)` at each position, before scaling.

        Args:
            rotary_dim: The channels that rotate. A `partial_rotary_factor` in `scaling` does not narrow it.
            max_positions: The table's length. It also fixes dynamic NTK's theta and LongRoPE's choice of factors.
            theta: Defaults to the `rope_theta` in `scaling`, else 10000.
            scaling: A Hugging Face `rope_parameters` or `rope_scaling` dict. Its `mrope_section` sets `axes`.
                A key that its `rope_type` lacks raises, unless it is off.
            style, axes: As in `RopeTable`.
            stored: If False, the table has no rows and takes no memory. It then also accepts float32 positions.
            device: Defaults to torch's default device.

        Returns:
            A new table. Its angles are computed in float64, and their cos and sin rounded to fp32.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: `rotary_dim` is odd, a value is out of range, `scaling` has an unknown type or key, or a stored
                table would have more than 2^31 entries.

        Example:
            >>> rd.RopeTable.build(128, 8192, theta=500000.0, scaling={"rope_type": "linear", "factor": 2.0})
            RopeTable(rotary_dim=128, max_positions=8192, style='half')
        """
        return cls._from_spec(built_spec(rotary_dim, max_positions, theta, scaling, style, axes), stored, device)

    @classmethod
    def from_config(
        cls,
        config: object,
        *,
        layer_type: str | None = None,
        max_positions: int | None = None,
        style: str | None = None,
        stored: bool = True,
        device: torch.device | str | int | None = None,
    ) -> Self:
        """Make the table of a Hugging Face model, of its text model, or of a diffusers model.

        Args:
            config: A config object, a dict, or the path of a `config.json`, of its folder or of a `params.json`.
            layer_type: Which table, for a model that has several: "sliding_attention", for example.
            max_positions: Defaults to the config's length, as a scaling extends it. It fixes dynamic NTK's theta, and
                LongRoPE's choice of factors, which needs it. In an axial table it is the length of the longest axis.
            style: Defaults to that of the config's `model_type` or `_class_name`. A type that is not listed needs it.
            stored, device: As in `build`.

        Returns:
            A new table, as from `build`. A warning names any work that stays with the caller.

        Raises:
            ValueError: The model or the layers asked for do not rotate, no table describes their angles, a key that may
                change the angles is not understood, or an argument above is needed and left out.
            FileNotFoundError: There is no config at the path. It does not download a model by its name.
            TypeError: An argument has the wrong type.

        Example:
            >>> rd.RopeTable.from_config({"model_type": "llama", "head_dim": 64, "max_position_embeddings": 2048})
            RopeTable(rotary_dim=64, max_positions=2048, style='half')
        """
        return cls._from_spec(configured_spec(config, layer_type, max_positions, style, stored), stored, device)

    @classmethod
    def axial(
        cls,
        widths: Sequence[int],
        max_positions: int,
        *,
        theta: float = 10000.0,
        style: str = "interleaved",
        stored: bool = True,
        device: torch.device | str | int | None = None,
    ) -> Self:
        """Make a table for images and video. Its positions have a first dimension for the axes, as M-RoPE's do.

        Args:
            widths: The channels that each axis rotates. Axis a owns the next `widths[a] / 2` pairs, and the i-th of
                them turns by `theta ** (-2i / widths[a])` at each of its positions. An axis may own none.
            max_positions: The length of the longest axis.
            theta, style, stored, device: As in `build`.

        Returns:
            A new table, whose `rotary_dim` is the sum of the widths.

        Raises:
            TypeError, ValueError: As in `build`, or the widths are not 1 to 16 even counts, or are all 0.

        Example:
            >>> table = rd.RopeTable.axial([32, 32], max_positions=16)
            >>> grid = torch.cartesian_prod(torch.arange(2), torch.arange(3)).T  # the rows and columns of 6 tokens
            >>> q, _ = rd.rotary_embedding(torch.randn(6, 8, 64), None, table, grid)
        """
        return cls._from_spec(axial_spec(widths, max_positions, theta, style), stored, device)

    @classmethod
    def from_frequencies(
        cls,
        frequencies: Tensor,
        *,
        style: str = "half",
        axes: Sequence[int] | None = None,
        attention_factor: float = 1.0,
    ) -> Self:
        """Make a table without rows, on the device of `frequencies`, which it copies.

        Args:
            frequencies: `[rotary_dim / 2]`: the radians that each pair turns at each position.
            style, axes: As in `RopeTable`.
            attention_factor: Multiplies cos and sin.

        Returns:
            A new table of 2^31 - 1 positions, as from `build` with `stored=False`.

        Raises:
            TypeError, ValueError: An argument has the wrong type, shape or value, or `frequencies` requires grad.

        Example:
            >>> rd.RopeTable.from_frequencies(torch.tensor([1.0, 0.1, 0.01]))
            RopeTable(rotary_dim=6, max_positions=2147483647, style='half', stored=False)
        """
        spectrum = Spectrum(checked_frequencies(frequencies), check_positive("attention_factor", attention_factor))
        return cls._from_spec(TableSpec(spectrum, MAX_POSITIONS, style, axes), False, frequencies.device)

    @classmethod
    def _from_spec(cls, spec: TableSpec, stored: bool, device: torch.device | str | int | None) -> Self:
        spectrum, style = spec.spectrum, check_style(spec.style)
        rotary_dim = 2 * len(spectrum.frequencies)
        check_length(rotary_dim, spec.max_positions, stored)
        if not (spectrum.frequencies * spec.max_positions).isfinite().all():
            raise ValueError("the angles overflow: theta is too small")
        with torch.inference_mode(False):
            if stored:
                table = cls(*cos_and_sin(spectrum, spec.max_positions), style=style, rotary_dim=rotary_dim)
            else:
                table = cls.__new__(cls)
                vars(table).update(_turns=fixed_point_turns(spectrum.frequencies), _max_positions=spec.max_positions)
                table._set_up(None, None, style, None)
        table._frequencies, table.axes = spectrum.frequencies, spec.axes
        if table.axes and spec.axial_count > 1:
            table._make_masks(table.axes, spec.axial_count)
            table._is_axial = True
        table.attention_factor = spectrum.attention_factor
        table.softmax_scale_factor = spectrum.softmax_scale_factor
        table._rotates_end = spec.rotates_end
        table._front_rotating_width, table._refused_heads = spec.front_rotating_width, spec.refused_heads
        return table.to(torch.empty(0, device=device).device)

    @classmethod
    def from_cos_sin_cache(cls, cache: Tensor, *, style: str = "half", axes: Sequence[int] | None = None) -> Self:
        """Wrap, without a copy, a tensor whose rows are cos and then sin, as vLLM's are.

        Args:
            cache: `[max_positions, rotary_dim]`, in any float dtype.
            style, axes: As in `RopeTable`.

        Returns:
            A table whose `cos` and `sin` are views of `cache`.

        Raises:
            TypeError, ValueError: An argument has the wrong type, dtype, shape or value.

        Example:
            >>> angles = torch.outer(torch.arange(128.0), torch.tensor([1.0, 0.1, 0.01]))
            >>> rd.RopeTable.from_cos_sin_cache(torch.cat([angles.cos(), angles.sin()], dim=1))
            RopeTable(rotary_dim=6, max_positions=128, style='half')
        """
        check_tensor("cache", cache, FLOAT_DTYPES)
        if cache.ndim != 2 or cache.shape[1] % 2 or cache.numel() == 0:
            raise ValueError(f"cache must be [max_positions, an even rotary_dim], got {list(cache.shape)}")
        if isinstance(cache, nn.Parameter):
            return cast(Self, JoinedTable(cache, style, axes))
        return cls(*_planes_of(cache), style=style, axes=axes, rotary_dim=cache.shape[1])

    @classmethod
    def from_freqs_cis(cls, freqs_cis: Tensor, *, style: str = "interleaved") -> Self:
        """Make a table from complex numbers, `cos + i * sin`.

        Args:
            freqs_cis: Complex `[max_positions, rotary_dim / 2]`, or real with one more axis, of 2.
            style: As in `RopeTable`.

        Returns:
            A table that holds a copy. An `nn.Parameter` is not copied, so that the table follows its training.

        Raises:
            TypeError, ValueError: An argument has the wrong type, dtype, shape or value.

        Example:
            >>> angles = torch.outer(torch.arange(128.0), torch.tensor([1.0, 0.1, 0.01]))
            >>> rd.RopeTable.from_freqs_cis(torch.exp(1j * angles))
            RopeTable(rotary_dim=6, max_positions=128, style='interleaved')
        """
        check_tensor("freqs_cis", freqs_cis, (torch.complex32, torch.complex64, torch.complex128, *FLOAT_DTYPES))
        with torch.inference_mode(False):
            parts = torch.view_as_real(freqs_cis.resolve_conj()) if freqs_cis.is_complex() else freqs_cis
            if parts.ndim != 3 or parts.shape[2] != 2 or parts.numel() == 0:
                raise ValueError(
                    "freqs_cis must be complex [max_positions, rotary_dim / 2], or real with a last axis of 2, "
                    f"got {freqs_cis.dtype} {list(freqs_cis.shape)}"
                )
            if isinstance(freqs_cis, nn.Parameter):
                return cast(Self, JoinedTable(freqs_cis, style, None))
            # The kernels' wide loads need each plane's pairs side by side.
            cos, sin = (part.clone(memory_format=torch.contiguous_format) for part in parts.unbind(2))
        return cls(cos, sin, style=style, rotary_dim=2 * cos.shape[1])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Take only the device from a conversion, and never lose the values to the meta device."""
        device = fn(torch.empty(0, device=self._by_pair.device)).device
        if device.type == "meta":
            return self
        with torch.inference_mode(False):
            # A parameter without values must be loaded or initialised, and shows as NaN until it is.
            super()._apply(lambda own: fn(own).fill_(torch.nan) if own.is_meta else own.to(device))
            for name in ("cos", "sin", "_turns", "_axis_masks"):
                if (tensor := vars(self).get(name)) is not None and not tensor.is_meta:
                    vars(self)[name] = tensor.to(device)
            if self._axes is not None and self._axis_masks is not None and self._axis_masks.is_meta:
                self._make_masks(self._axes, len(self._axis_masks))
        return self

    def extra_repr(self) -> str:
        more = ("" if self._turns is None else ", stored=False") + (
            f", hadamard={self.hadamard}" if self.hadamard else ""
        )
        return f"rotary_dim={self.rotary_dim}, max_positions={self.max_positions}, style={self.style!r}{more}"


class JoinedTable(RopeTable):
    """Its cos and sin are views of one parameter, taken at each call so that they follow its updates and moves."""

    def __init__(self, cos_sin: nn.Parameter, style: str, axes: Sequence[int] | None) -> None:
        nn.Module.__init__(self)
        self.cos_sin, self.style = cos_sin, check_style(style)
        self.axes, self.attention_factor, self.softmax_scale_factor = axes, 1.0, 1.0

    @property
    def cos(self) -> Tensor:  # type: ignore[override]
        return _planes_of(self.cos_sin)[0]

    @property
    def sin(self) -> Tensor:  # type: ignore[override]
        return _planes_of(self.cos_sin)[1]


def _planes_of(cos_sin: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the tensor that `from_cos_sin_cache` or `from_freqs_cis` takes."""
    if cos_sin.is_complex():
        return cos_sin.real, cos_sin.imag
    pairs = cos_sin.shape[1] // 2
    return (cos_sin[..., 0], cos_sin[..., 1]) if cos_sin.ndim == 3 else (cos_sin[:, :pairs], cos_sin[:, pairs:])
