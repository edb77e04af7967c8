"""Proves that calls of one form are a rotation, by running small ones beside each reading that could replace them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import FLOAT_DTYPES, INDEX_DTYPES
from ...backends._torch.devices import beside_captures, is_capturing
from ...backends._torch.internals import in_functorch, without_function_modes
from .._common.findings import NotNowError, Reading, UnprovenError
from .._run.forms import Form, tensors_in
from .._run.versions import Version
from .isolation import NoAddresses, OwnKernelError, apart_from_the_call
from .readings import arrangements, completions
from .specimens import Outcome, Positions, Specimen, in_float32, resized, shrunk

CPU = torch.device("cpu")
_STEPS = 2, 5  # two sets of sizes, so that no relation between them holds by chance
_LONG_STEPS = 128, 131  # for a function that knows its count of heads or of prefix tokens
_MOST_AXES = 4  # a constant up to this is taken for an axis
_MOST_ELEMENTS = 2**22
_MOST_VERDICTS = 256
_BAD_POSITIONS: tuple[Positions, ...] = "negative", "too large"


class FailsError(UnprovenError):
    """The function raised."""


class HasKernelError(FailsError):
    """The function was stopped before it could launch a kernel of its own."""


def prove(
    version: Version, form: Form, device: torch.device, autocast: torch.dtype | None, *, rebinds: bool
) -> Reading:
    """For a real call. Raises `UnprovenError` with the rest of a sentence that starts with the function's name.

    Args:
        rebinds: Whether the caller gives the results the names of the arguments, and so never sees those again.
    """
    verdicts = version.verdicts
    thresholds = {abs(number) for number in version.integers if abs(number) > _MOST_AXES}

    def verdict(keeps_small_gaps: bool, own_device: torch.device | None) -> Reading:
        steps = _LONG_STEPS if keeps_small_gaps else _STEPS
        forms = [shrunk(form, thresholds, step, keeps_small_gaps) for step in steps]
        if (key := (*forms, autocast, own_device)) not in verdicts:
            if in_functorch() or is_capturing(device):
                raise NotNowError("is first called so in a capture or a torch.func transform; call it once before")
            if len(verdicts) >= _MOST_VERDICTS:
                raise UnprovenError(f"has been called in over {_MOST_VERDICTS} forms, too many to probe each")
            try:
                with apart_from_the_call(), beside_captures(own_device or CPU):
                    verdicts[key] = Proof(version.function, own_device, rebinds).reading(forms[0], forms[1], autocast)
            except UnprovenError as reason:
                verdicts[key] = type(reason)(*reason.args)  # without the frames, which hold the caller's tensors
        if isinstance(known := verdicts[key], UnprovenError):
            raise type(known)(*known.args)
        return known

    try:
        return verdict(False, None)
    except HasKernelError:
        if device.type == "meta":
            raise
    except FailsError:
        try:
            return verdict(True, None)
        except FailsError:
            if device.type in ("cpu", "meta"):
                raise
    return verdict(False, device)


class Proof:
    """Probes one function.

    Args:
        own_device: Where to run a function that cannot run as ordinary ops on the CPU. It then gets only valid calls.

    Attributes:
        searches: For how many forms its results have been compared with readings.
    """

    def __init__(self, function: Callable[..., Any], own_device: torch.device | None, rebinds: bool) -> None:
        self._function, self._own_device, self._rebinds = function, own_device, rebinds
        self.searches = 0

    def reading(self, form: Form, other: Form, autocast: torch.dtype | None) -> Reading:
        """`other` is the same form with other sizes."""
        shapes = tensors_in(form)
        if any(0 in shape for shape, _ in shapes):
            raise UnprovenError("is given an empty tensor")
        if not (candidates := arrangements(shapes)):
            raise UnprovenError("is not given just one or two tensors of heads, and tables with a row for each token")
        if max(shape.numel() for shape, _ in tensors_in(other)) > _MOST_ELEMENTS:
            raise FailsError("could be probed only on large tensors")
        has_indices = any(dtype in INDEX_DTYPES for _, dtype in shapes)
        if has_indices and self._own_device is not None:
            raise UnprovenError("takes indices and does not run on the CPU, where a probe could try bad ones")
        specimen = Specimen(in_float32(form))
        reading = self._search(specimen, candidates, has_indices)
        self._check(reading, specimen, None, "has another gradient than its rotation has")
        dense, transposed = (self._outcome_or_none(specimen, memory=memory) for memory in ("dense", "transposed"))
        self._check_inputs_survive(reading, specimen, [dense, transposed])
        reading = reading._replace(
            is_contiguous=transposed is None or all(map(Tensor.is_contiguous, transposed.results))
        )
        unsteady = "is a rotation for some sizes or dtypes, but not for all"
        if reading.layout == "thd" and reading.rows == "all":  # a replay serves any count of packed tokens
            single = resized(specimen.form, {shapes[reading.heads[0]][0][0]: 1})
            self._check(reading, Specimen(single), None, unsteady)
        return self._check(reading, Specimen(other), autocast, unsteady)

    def runs(self, form: Form) -> bool:
        """Whether the function takes such a call at all, which is quicker to find than a reading."""
        return self._outcome_or_none(Specimen(form)) is not None

    def _search(self, specimen: Specimen, candidates: Sequence[Reading], has_indices: bool) -> Reading:
        theirs = self._outcome(specimen)
        bad = [Specimen(specimen.form, positions) for positions in _BAD_POSITIONS if has_indices]
        of_bad = [self._outcome_or_none(other) for other in bad]
        is_unsafe = False
        fitting = _fitting(candidates, specimen, theirs.results)
        self.searches += bool(fitting)
        for reading in (reading for candidate in fitting for reading in completions(candidate, specimen.shapes)):
            if _agrees(reading, specimen, theirs):
                if all(_agrees(reading, *case) for case in zip(bad, of_bad, strict=True)):
                    return reading
                is_unsafe = True
        if is_unsafe:
            raise UnprovenError("treats positions outside its table in a way of its own")
        raise UnprovenError("computes no rotation that rope_dispatch has")

    def _check(self, reading: Reading, specimen: Specimen, autocast: torch.dtype | None, otherwise: str) -> Reading:
        """Compares the results and the gradients. Returns the reading with the results' dtype."""
        theirs = self._outcome(specimen, learned=reading.heads, autocast=autocast)
        if len(dtypes := {result.dtype for result in theirs.results}) == 2:
            raise UnprovenError("returns q and k in different dtypes")
        reading = reading._replace(dtype=dtypes.pop()) if dtypes else reading
        if reading.dtype not in FLOAT_DTYPES or not _agrees(reading, specimen, theirs, autocast, with_gradients=True):
            raise UnprovenError(otherwise)
        return reading

    def _check_inputs_survive(self, reading: Reading, specimen: Specimen, outcomes: Sequence[Outcome | None]) -> None:
        """A launch leaves its inputs alone. A function need not, if it only saves a copy where the strides allow."""
        if overwritten := {place for outcome in outcomes if outcome for place in outcome.overwritten}:
            may_overwrite = self._rebinds and overwritten.issubset(reading.heads)
            gapped = self._outcome_or_none(specimen, memory="with gaps") if may_overwrite else None
            if gapped is None or gapped.overwritten:
                raise UnprovenError("overwrites its arguments, and its caller may rely on that")

    def _outcome(self, specimen: Specimen, **options: Any) -> Outcome:
        try:
            with NoAddresses() if self._own_device is None else contextlib.nullcontext():
                return specimen.outcome(self._function, self._own_device or CPU, **options)
        except UnprovenError:
            raise
        except OwnKernelError:
            raise HasKernelError("runs a kernel of its own") from None
        except Exception as error:  # model code may raise anything at shapes that it never meets
            raise FailsError(f"raises {type(error).__name__} on small tensors") from None

    def _outcome_or_none(self, specimen: Specimen, **options: Any) -> Outcome | None:
        try:
            return self._outcome(specimen, **options)
        except HasKernelError:
            raise
        except FailsError:
            return None


def _fitting(candidates: Sequence[Reading], specimen: Specimen, results: Sequence[Tensor]) -> list[Reading]:
    """Those whose heads have the results' shapes."""
    if not results or results[0].dtype not in FLOAT_DTYPES:
        return []
    shapes = [result.shape for result in results]
    alike = (it for it in candidates if [specimen.shapes[place][0] for place in it.heads] == shapes)
    return [candidate._replace(dtype=results[0].dtype) for candidate in alike]


def _agrees(
    reading: Reading,
    specimen: Specimen,
    theirs: Outcome | None,
    autocast: torch.dtype | None = None,
    with_gradients: bool = False,
) -> bool:
    """`theirs` is None if the function raised, as the reading then must."""
    try:
        with without_function_modes():  # they would double the time
            ours = specimen.expected(reading, with_gradients)
    except UnprovenError:
        return False
    except (IndexError, RuntimeError):
        return theirs is None
    if theirs is None:
        return False
    found, wanted = [*theirs.results, *theirs.gradients], [*ours.results, *ours.gradients]
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in wanted]:
        return False
    # A model rounds each product, and we round once.
    dtypes = [dtype for _, dtype in specimen.shapes if dtype not in INDEX_DTYPES]
    tolerance = 4 * max(torch.finfo(dtype).eps for dtype in (*dtypes, reading.dtype, autocast or torch.float32))
    return all(bool((a.double() - b.double()).abs().max() <= tolerance) for a, b in zip(found, wanted, strict=True))
