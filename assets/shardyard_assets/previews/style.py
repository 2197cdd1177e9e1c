"""The colours and matplotlib settings of previews. Importing this does not import matplotlib."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardyard_store.errors import ShardyardError

SCALE = 2
"""Pixels per point. All lengths on a page are in points."""

BACKGROUND, TEXT, MUTED, MISSING = "#f5f6f8", "#1c2330", "#5f6b7a", "#a9adb3"
BLUE, ORANGE, GREEN, PALE_BLUE = "#2f6fb5", "#e0641b", "#009e73", "#b9d2ec"
SERIES = (
    *(BLUE, ORANGE, GREEN, "#cc79a7", "#e6b400"),
    *("#56b4e9", "#7b4fb0", "#8c5a3c", "#444b55", "#9bbb3a"),
)
"""Chosen so that colour-blind readers can tell them apart."""

_SETTINGS: dict[str, Any] = {
    "font.family": "DejaVu Sans",  # it ships with matplotlib
    "font.size": 9,
    "text.parse_math": False,  # a "$" in a caption is a dollar sign
    "text.hinting": "no_hinting",  # so that drawn text is as wide as measured text
    "axes.facecolor": BACKGROUND,
    "axes.linewidth": 0,
    "axes.axisbelow": True,
    "axes.labelsize": 10,
    "axes.labelpad": 2,
    "axes.formatter.limits": (-3, 6),
    "axes.formatter.offset_threshold": 6,
    "grid.color": "#dde1e6",
    "lines.linewidth": 1,
    "image.interpolation_stage": "data",
    "legend.frameon": False,
    "legend.handlelength": 1,
    "legend.handletextpad": 0.4,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], MUTED),
    **{f"{axis}tick.major.{name}": 2.5 for axis in "xy" for name in ("size", "pad")},
}
_LOCK = threading.Lock()


@contextmanager
def preview_style() -> Iterator[None]:
    """Use matplotlib with our settings in place of the user's, and with its warnings silenced.

    matplotlib reads its settings from one global table, and has none for a single figure.
    So only one thread draws at a time, and everything is restored on exit.
    """
    logger = logging.getLogger("matplotlib")
    with _LOCK, warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        try:
            import matplotlib
        except ValueError as error:
            raise ShardyardError(
                f"matplotlib cannot start. Check your matplotlibrc and MPLBACKEND: {error}"
            ) from error
        settings: Any = dict(matplotlib.rcParamsDefault) | _SETTINGS
        del settings["backend"]  # `rc_context` would not restore it
        with matplotlib.rc_context(settings):
            yield
