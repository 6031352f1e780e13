"""A monitor's evidence against each claim."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from pyro_pacbnn.certificates.monitoring.monitor import Monitor
from pyro_pacbnn.report.plots._axes import GREY, PALETTE, axes_or_new, plain, say
from pyro_pacbnn.wording import quantity

_MOST_NAMED = 8
_DECADES_SHOWN = 3


def evidence(monitor: Monitor, *, ax: Axes | None = None) -> Axes:
    """The evidence against each watched claim after each batch, and the level of an alarm."""
    ax = axes_or_new(ax)
    history = monitor.history / math.log(10)
    if not history.index.any() or not monitor.watched:
        return say(ax, "No claim has been tested yet.")
    alarm = math.log10(monitor.threshold)
    # Evidence soon grows beyond any scale, and the alarm would be lost at the bottom.
    top = alarm + _DECADES_SHOWN
    rows = np.append(0, history.index)
    for rank, name in enumerate(history.max().sort_values(ascending=False).index):
        values = np.append(0, history[name].clip(upper=top))
        if rank < _MOST_NAMED:
            ax.plot(rows, values, ".-", color=PALETTE[rank], label=plain(name, 30))
        else:
            ax.plot(rows, values, color="0.8", linewidth=0.8, zorder=1)
    ax.axhline(alarm, color=GREY, linestyle="--", label="alarm")
    ax.set(xlabel="labelled rows that were counted", ylabel="evidence against the claim")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda power, _: quantity(10.0**power, 2)))
    ax.legend(frameon=False)
    return ax
