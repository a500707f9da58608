"""Draws an audit's bars as SVG, which a notebook shows with no plotting library."""

from html import escape
from typing import NamedTuple

_ROW, _LETTER, _LONGEST_BAR, _NOTE = 20, 7.3, 300, 210
_STAYS, _REMOVED = "#3b75af", "#ef8636"


class Bar(NamedTuple):
    label: str
    whole: float
    stays: float
    note: str


def bar_chart(title: str, panels: dict[str, list[Bar]]) -> str:
    left = 20 + _LETTER * max(len(bar.label) for bars in panels.values() for bar in bars)
    parts, y = [_text(10, _ROW, title, 'font-weight="bold"')], 2 * _ROW
    for x, colour, meaning in ((10, _REMOVED, "removed by skip"), (170, _STAYS, "stays in fp8")):
        parts += _box(x, y, 12, colour), _text(x + 18, y, meaning)
    for heading, bars in panels.items():
        y += _ROW * 3 // 2
        parts.append(_text(10, y, heading, 'font-weight="bold"'))
        unit = _LONGEST_BAR / (max(bar.whole for bar in bars) or 1)
        for label, whole, stays, note in bars:
            y += _ROW
            parts += (
                _text(left - 8, y, label, 'text-anchor="end"'),
                _box(left, y, whole * unit, _REMOVED),
                _box(left, y, stays * unit, _STAYS),
                _text(left + whole * unit + 6, y, note),
            )
    width = max(left + _LONGEST_BAR + _NOTE, 20 + _LETTER * len(title))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{y + _ROW}" '
        'font-family="monospace" font-size="12"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(parts)}</svg>"
    )


def _text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def _box(x: float, y: int, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y - 11}" width="{width:.1f}" height="14" fill="{colour}"/>'
