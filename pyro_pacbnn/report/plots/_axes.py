"""What the plots share: axes, colours, and text that stays text."""

import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

PALETTE = sns.color_palette("colorblind")
BLUE, ORANGE, GREEN, RED = PALETTE[:4]
GREY = "0.45"


def axes_or_new(ax: Axes | None) -> Axes:
    """The given axes or those of a new figure, without their top and right lines."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    sns.despine(ax=ax)
    return ax


def plain(name: object, limit: int = 40) -> str:
    """`name` as matplotlib must get it to draw it as it is, cut in the middle to `limit`."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"
    # Dollars would start a formula, and a legend skips a label that starts with an underscore.
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def percent() -> FuncFormatter:
    """A formatter that shows a share as a percentage."""
    return FuncFormatter(lambda share, _: f"{round(100 * share, 8):g}%")


def label_log_axis(axis: Axis) -> None:
    """Plain numbers at 1 and 3. Over a short range, matplotlib's own labels run together."""
    low, high = axis.get_view_interval()
    if high / low < 10**5:
        axis.set_major_locator(LogLocator(subs=(1, 3) if high / low > 30 else (1, 2, 5)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(NullFormatter())


def say(ax: Axes, message: str) -> Axes:
    """Show a message where there is nothing to draw."""
    ax.text(0.5, 0.5, message, ha="center", va="center", color=GREY, transform=ax.transAxes)
    ax.set_axis_off()
    return ax
