"""The README's chart: whole models on the left, and one kernel on the right."""

import html
from collections.abc import Callable, Mapping

from ..contestants import EAGER, OURS
from ..markdown import figure
from ..model_contestants import LIGER, PATCHED, REAL_MODELS
from ..results import Results
from ..suites.in_layer import NORM_STORE
from .kernels import JOBS, LIBRARIES, OPS, layer_times
from .provenance import gpu

Groups = Mapping[str, Mapping[str, float]]  # by title, then by contestant
_PLAIN = "Plain PyTorch"
_COLOURS = {OURS: "#1f6fb5", _PLAIN: "#6e7781"}
_OTHERS_COLOUR = "#c3c9d0"
# In pixels, at the width of a README.
_PANEL, _MARGIN, _NAMES, _LONGEST_BAR, _ROW, _GAP = 420, 16, 104, 230, 20, 12
_SUITES = {"model_training": "training step", "generation": "generate"}


def svg(results: Results) -> str:
    left, left_height = _panel("A whole model", "Speed, higher is better", _models(results), "{:.2f}x".format)
    right, right_height = _panel(
        "One call, on 2048 tokens", "GPU time, lower is better", _kernels(results), lambda it: f"{figure(it)} µs"
    )
    width, height = 2 * _PANEL, max(left_height, right_height) + _ROW + _MARGIN
    caption = f"{gpu(results)}, bf16. The models are not compiled, and Liger is its q/k norm and RoPE. "
    caption += "The calls have Llama 3 8B's heads."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"',
        'font-family="Helvetica, Arial, sans-serif" font-size="14" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        *left,
        f'<g transform="translate({_PANEL})">',
        *right,
        "</g>",
        _text(_MARGIN, height - _MARGIN, caption, 'font-size="13" fill="#59636e"'),
    ]
    return "\n".join([*parts, "</svg>\n"])


def _models(results: Results) -> Groups:
    groups = {}
    for model in REAL_MODELS:
        for suite, work in _SUITES.items():
            gains = results[suite, "cuda"].table(model)["speed-up"]
            liger = {LIGER: gains[LIGER]} if LIGER in gains else {}
            groups[f"{model}, {work}"] = {OURS: gains[PATCHED], **liger, _PLAIN: 1.0}
    return groups


def _kernels(results: Results) -> Groups:
    names = {name: name for name in (OURS, *LIBRARIES, "torch.compile")} | {EAGER: _PLAIN}
    columns = {job: results["serving", "cuda"].table(op)["2048"] for op, job in OPS.items()}
    in_layer = {row.removeprefix(f"{NORM_STORE}: "): time for row, time in layer_times(results)["2048"].items()}
    columns[f"{JOBS[NORM_STORE]}, timed inside a layer"] = in_layer
    return {job: {shown: it[name] for name, shown in names.items() if name in it} for job, it in columns.items()}


def _panel(title: str, subtitle: str, groups: Groups, label: Callable[[float], str]) -> tuple[list[str], int]:
    """Its elements and its height. All its bars have one scale, which starts at 0."""
    scale = _LONGEST_BAR / max(value for group in groups.values() for value in group.values())
    y, start = _MARGIN + 2 * _ROW, _MARGIN + _NAMES
    parts = [
        _text(_MARGIN, y - _ROW - 4, title, 'font-size="17" font-weight="bold"'),
        _text(_MARGIN, y - 4, subtitle, 'fill="#59636e"'),
    ]
    for heading, group in groups.items():
        y += _GAP + _ROW
        parts.append(_text(_MARGIN, y - 6, heading, 'font-weight="bold"'))
        for name, value in group.items():
            length, colour = scale * value, _COLOURS.get(name, _OTHERS_COLOUR)
            parts += [
                _text(_MARGIN, y + 14, name),
                f'<rect x="{start}" y="{y + 2}" width="{length:.1f}" height="{_ROW - 4}" fill="{colour}"/>',
                _text(start + length + 6, y + 14, label(value), 'font-weight="bold"' if name == OURS else ""),
            ]
            y += _ROW
    return parts, y + _GAP


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}"{style and " "}{style}>{html.escape(words, quote=False)}</text>'
