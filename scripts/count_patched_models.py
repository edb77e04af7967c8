"""Patches every model class of transformers and diffusers that rotates, and counts what became of them.

    python scripts/count_patched_models.py [--list] [transformers] [diffusers]

Each class is built from its default config on the meta device, so that no weights are needed. A class counts as
rotating if it has a module whose source applies a rotation or makes its angles, whatever `patch` makes of it.
Exits with 1 if such a class is reported as having nothing to patch and nothing to skip.
"""

import argparse
import collections
import contextlib
import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import rope_dispatch as rd

_ROTATES = re.compile(r"apply_?\w*(rotary|rope)\w*\(|rotate_half\(|^class \w*(Rotary|Rope|RoPE)", re.MULTILINE)
_OUTCOMES = ("fused", "patched, not fused", "partly skipped", "skipped", "reported as empty")
Builders = Iterator[tuple[str, Callable[[], nn.Module]]]


def transformers_models() -> Builders:
    """The causal language model of each type that has one, and otherwise its base model."""
    transformers = importlib.import_module("transformers")
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    transformers.logging.set_verbosity_error()

    def build(name: str) -> nn.Module:
        cls = getattr(transformers, name)
        config = cls.config_class()
        model: nn.Module = cls(config)
        return model

    names = {**auto.MODEL_MAPPING_NAMES, **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}.values()
    for name in sorted({entry if isinstance(entry, str) else entry[0] for entry in names}):
        with contextlib.suppress(Exception):  # it needs a package that is not installed
            if _mentions_rope(getattr(transformers, name)):
                yield name, functools.partial(build, name)


def diffusers_models() -> Builders:
    diffusers = importlib.import_module("diffusers")
    diffusers.logging.set_verbosity_error()
    for name in sorted(set(diffusers.models.__all__)):
        cls = getattr(diffusers.models, name)
        if diffusers.ModelMixin in getattr(cls, "__mro__", ()) and _mentions_rope(cls):
            yield name, cls


def _mentions_rope(cls: type) -> bool:
    return re.search(r"rotary|(?<![a-z])rope", Path(inspect.getfile(cls)).read_text(encoding="utf-8"), re.I) is not None


@functools.cache
def _class_rotates(cls: type) -> bool:
    return not cls.__module__.startswith(("torch.", "builtins")) and bool(_ROTATES.search(inspect.getsource(cls)))


def rotates(model: nn.Module) -> bool:
    parts = (part for module in model.modules() for part in (module, getattr(module, "processor", None)))
    classes: set[Any] = {type(part) for part in parts}
    return any(map(_class_rotates, classes))


def outcome(handle: rd.hf.Patch) -> str:
    if handle.skipped:
        return "partly skipped" if handle.patched else "skipped"
    return "fused" if handle.fused else "patched, not fused" if handle.patched else "reported as empty"


def survey(builders: Builders, lists: bool) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for name, build in builders:
        try:
            with torch.device("meta"):
                model = build()
        except Exception:  # many defaults are incomplete
            counts["not built"] += 1
            continue
        if rotates(model):
            handle = rd.hf.patch(model)
            counts[outcome(handle)] += 1
            if lists:
                print(f"{name}: {outcome(handle)}: {handle}", flush=True)
    return counts


def main() -> None:
    libraries = {"transformers": transformers_models, "diffusers": diffusers_models}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="*", help="transformers, diffusers, or by default both")
    parser.add_argument("--list", action="store_true", help="print each class, with the reasons for what was skipped")
    options = parser.parse_args()
    if unknown := set(options.libraries) - libraries.keys():
        parser.error(f"unknown library {unknown.pop()!r}")
    warnings.simplefilter("ignore")
    counts = {name: survey(libraries[name](), options.list) for name in options.libraries or libraries}

    print(f"| classes | rotating | {' | '.join(_OUTCOMES)} | not built |\n|---|{'--:|' * (len(_OUTCOMES) + 2)}")
    for name, count in counts.items():
        cells = [
            sum(count[outcome] for outcome in _OUTCOMES),
            *(count[outcome] for outcome in (*_OUTCOMES, "not built")),
        ]
        print(f"| {name} {importlib.import_module(name).__version__} | {' | '.join(map(str, cells))} |")
    raise SystemExit(1 if any(count["reported as empty"] for count in counts.values()) else 0)


if __name__ == "__main__":
    main()
