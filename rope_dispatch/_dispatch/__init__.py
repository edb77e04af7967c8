"""Chooses the backend for a job."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._base.checks import one_of, wrong_type
from ..backends import faults
from ..backends._torch.notices import warn_caller
from ..backends.job import Job
from .registry import BACKENDS, load_backend, platform_of

Device = torch.device | str | int | None


class BackendUnavailableError(RuntimeError):
    """None of the backends that were asked for can take the call. The message gives each one's reason.

    Example:
        >>> q, table = torch.randn(3, 8, 64), rd.RopeTable.build(64, max_positions=128)
        >>> try:
        ...     rd.rotary_embedding(q, None, table, torch.arange(3), backend="cuda")
        ... except rd.BackendUnavailableError as error:
        ...     print(error)
        no requested backend can take this call:
          cuda: it needs an NVIDIA GPU, and the device is cpu
    """


@dataclass(frozen=True)
class Resolution:
    """The backend that takes a call (None if none does), and why each one before it does not."""

    backend: str | None
    rejected: dict[str, str]


class _Override(threading.local):
    def __init__(self) -> None:
        # Set here, not on the class, so that torch.compile guards on it.
        self.order: str | None = None


override = _Override()
_warned: set[tuple[str, str]] = set()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the backend for this thread's calls within a `with` block.

    It overrides the variable ROPE_DISPATCH_BACKEND, and a call's own `backend` overrides it.

    Args:
        name: "auto"; or "cuda", "hip", "triton", "ascend", "cpu" or "torch"; or several of those with commas between,
            to try in that order.

    Returns:
        A context manager.

    Raises:
        TypeError, ValueError: On entering the block, if `name` is not such a string.

    Example:
        >>> q, table = torch.randn(3, 8, 64), rd.RopeTable.build(64, max_positions=128)
        >>> with rd.use_backend("torch"):
        ...     rd.explain(rd.rotary_embedding, q, None, table, torch.arange(3)).backend
        'torch'
    """
    _parse_order(name, "the backend's name")
    previous, override.order = override.order, name
    try:
        yield
    finally:
        override.order = previous


def available_backends(device: Device = None) -> list[str]:
    """List the backends that "auto" can use on the device, and build them if need be.

    Args:
        device: Defaults to the current accelerator, or to the CPU if there is none.

    Returns:
        Their names, best first. The last is always "torch".

    Raises:
        RuntimeError: torch knows no such device.

    Example:
        >>> rd.available_backends("cpu")[-1]
        'torch'
    """
    target = resolve_device(device)
    return [name for name in BACKENDS if auto_rejection(name, target) is None]


def warmup(device: Device = None) -> None:
    """Build and load now the backend that calls on the device will use, rather than at the first call.

    On a GPU, each new set of head counts and options may still compile a kernel at its first call.

    Args:
        device: As in `available_backends`.

    Raises:
        BackendUnavailableError: No backend that `use_backend` or ROPE_DISPATCH_BACKEND names works on the device.
        RuntimeError: torch knows no such device, or cannot use it on this machine.

    Example:
        >>> rd.warmup("cpu")
    """
    target = resolve_device(device)
    try:
        torch.empty(0, device=target)
    except (AssertionError, RuntimeError) as error:  # the first is from a torch that was built without that device
        raise RuntimeError(f"cannot warm up {target}, since PyTorch cannot use it on this machine") from error
    if choose(override.order, target, None) == "torch" and not faults.checked_on_host(target):
        faults.flags_on(target)


def resolve_device(device: Device) -> torch.device:
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return torch.device(device)


def auto_rejection(name: str, device: torch.device) -> str | None:
    """Why "auto" cannot use the backend on the device, or None."""
    return _off_platform(name, device) or load_backend(name).unavailable(device)


def is_auto(order: object) -> bool:
    return _requested(order) is None


def why_only_torch(device: torch.device) -> str | None:
    """Why "auto" has nothing but the `torch` backend for the device, or None if it has another."""
    resolution = resolve("auto", device, None)
    if resolution.backend != "torch":
        return None
    broken = [f"{name}: {reason}" for name, reason in resolution.rejected.items() if not _off_platform(name, device)]
    return "; ".join(broken) or f"there are no kernels for {device.type} devices"


def resolve(order: object, device: torch.device, job: Job | None) -> Resolution:
    names = _requested(order)
    rejected: dict[str, str] = {}
    for name in names or BACKENDS:
        reason = load_backend(name).unavailable(device) if names else auto_rejection(name, device)
        if reason is None and job is not None:
            reason = load_backend(name).declines(job)
        if reason is None:
            return Resolution(name, rejected)
        rejected[name] = reason
    return Resolution(None, rejected)


def choose(order: object, device: torch.device, job: Job | None) -> str:
    """Like `resolve`, but raises if no backend is left, and warns once if "auto" had to fall back."""
    resolution = resolve(order, device, job)
    if resolution.backend is None:
        raise _none_left(resolution.rejected)
    if _requested(order) is None:
        platform, broken = platform_of(device), {}
        for name, reason in resolution.rejected.items():
            if _off_platform(name, device):
                continue
            if not load_backend(name).unavailable(device):  # it works, and only declined this call
                break
            if (name, platform) not in _warned:
                broken[name] = reason
        if broken:
            _warned.update((name, platform) for name in broken)
            warn_caller(f"rope_dispatch falls back to its {resolution.backend} backend:{_listed(broken)}")
    return resolution.backend


def resolve_to_torch(order: object, device: torch.device, cause: str) -> Resolution:
    """For a call that only ordinary PyTorch ops can serve."""
    names = _requested(order)
    rejected: dict[str, str] = {}
    for name in names or BACKENDS:
        if name == "torch":
            return Resolution(name, rejected)
        rejected[name] = (None if names else _off_platform(name, device)) or f"{cause}, which needs the torch backend"
    return Resolution(None, rejected)


def require_torch(order: object, device: torch.device, cause: str) -> None:
    if "torch" not in (_requested(order) or BACKENDS):
        raise _none_left(resolve_to_torch(order, device, cause).rejected)


def check_order(order: object) -> None:
    if order is not None:
        _parse_order(order, "backend")


def _none_left(rejected: dict[str, str]) -> BackendUnavailableError:
    return BackendUnavailableError("no requested backend can take this call:" + _listed(rejected))


def _listed(reasons: dict[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())


def _off_platform(name: str, device: torch.device) -> str | None:
    platforms = BACKENDS[name].platforms
    if platforms is None or platform_of(device) in platforms:
        return None
    return f"it is for {one_of(platforms)} devices, and the device is {device}"


def _requested(order: object) -> tuple[str, ...] | None:
    """The names to try, or None for "auto"."""
    if order is None:
        read = _read_environment if torch.compiler.is_dynamo_compiling() else _read_environment_once
        return _parse_order(read(), "ROPE_DISPATCH_BACKEND")
    return _parse_order(order, "backend")


def _read_environment() -> str:
    return os.environ.get("ROPE_DISPATCH_BACKEND", "").strip() or "auto"


_read_environment_once = functools.cache(_read_environment)


def _parse_order(order: object, source: str) -> tuple[str, ...] | None:
    if not isinstance(order, str):
        raise wrong_type(source, order, "a string")
    words = [word.strip().lower() for word in order.split(",")]
    if words == ["auto"]:
        return None
    aliases = {entry.alias: name for name, entry in BACKENDS.items()}
    names = tuple(aliases.get(word, word) for word in words)
    if not all(name in BACKENDS for name in names):
        raise ValueError(
            f"{source} must be 'auto', or one or more of {', '.join(BACKENDS)} with commas between, got {order!r}"
        )
    return names
