"""Puts users' text into pictures as it is written."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import matplotlib
from matplotlib import font_manager

from jax_overlap._measure.text import printable

_LONGEST = 160


@contextlib.contextmanager
def lettering(path: Path) -> Iterator[Callable[[str], str]]:
    """Draw and save inside this, and pass users' text through the function that it gives.

    An SVG holds text, which the viewer's fonts draw. Elsewhere, a character that matplotlib's fonts
    lack is spelled out, since all such would be the same box.
    """
    is_svg = path.suffix.lower() == ".svg"
    fonts = [
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        for family in matplotlib.rcParams["font.family"]
    ]

    def letter(character: str) -> str:
        drawable = is_svg or any(font.get_char_index(ord(character)) for font in fonts)
        return character if drawable else ascii(character)[1:-1]

    def spell(text: str) -> str:
        return "".join(map(letter, printable(text[:_LONGEST]))) + "..." * (len(text) > _LONGEST)

    with (
        matplotlib.rc_context(
            {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield spell
