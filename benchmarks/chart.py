"""Draws the in-layer ratios as an SVG file: a panel for each op, and a line for each model."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean

import torch

Lines = Mapping[str, Mapping[int, float]]
_WIDTH, _HEIGHT, _MARGIN = 380, 230, 50


def draw(path: Path, panels: Mapping[str, Lines]) -> None:
    ratios = [ratio for lines in panels.values() for line in lines.values() for ratio in line.values()]
    tenths = range(min(9, math.floor(10 * min(ratios))), max(11, math.ceil(10 * max(ratios))) + 1)
    width, height = len(panels) * (_WIDTH + _MARGIN) + _MARGIN // 2, _HEIGHT + 2 * _MARGIN + 10
    caption = f"{torch.cuda.get_device_name()}, bf16. Thin lines: each model and style. Thick: their geometric mean."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"',
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(width / 2, height - 8, f"{caption} Below 1, we are faster."),
    ]
    for place, (title, lines) in enumerate(panels.items()):
        parts.append(f'<g transform="translate({_MARGIN + place * (_WIDTH + _MARGIN)} {_MARGIN - 15})">')
        parts += [*_panel(title, lines, tenths), "</g>"]
    path.write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


def _panel(title: str, lines: Lines, tenths: range) -> list[str]:
    counts = list(next(iter(lines.values())))

    def x(tokens: int) -> float:
        return _WIDTH * math.log(tokens) / math.log(counts[-1])

    def y(ratio: float) -> float:
        return _HEIGHT * (tenths[-1] - 10 * ratio) / (len(tenths) - 1)

    def curve(line: Mapping[int, float], style: str) -> str:
        points = " ".join(f"{x(tokens):.1f},{y(ratio):.1f}" for tokens, ratio in line.items())
        return f'<polyline points="{points}" fill="none" {style}/>'

    parts = [_text(_WIDTH / 2, -14, title, 'font-weight="bold"'), _text(_WIDTH / 2, _HEIGHT + 36, "tokens")]
    for tenth in tenths:
        level = dict.fromkeys((counts[0], counts[-1]), tenth / 10)
        parts.append(curve(level, f'stroke="{"black" if tenth == 10 else "#ddd"}"'))
        parts.append(_text(-18, y(tenth / 10) + 4, f"{tenth / 10:.1f}"))
    parts += [_text(x(tokens), _HEIGHT + 18, str(tokens)) for tokens in counts]
    parts += [curve(line, 'stroke="#1f6fb5" stroke-opacity="0.3"') for line in lines.values()]
    means = {tokens: geometric_mean(line[tokens] for line in lines.values()) for tokens in counts}
    return [*parts, curve(means, 'stroke="#1f6fb5" stroke-width="3"')]


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="middle" {style}>{words}</text>'
