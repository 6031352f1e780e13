"""What a model of a time series achieved in each later period."""

from matplotlib.axes import Axes

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.report.plots._axes import BLUE, GREEN, axes_or_new, percent, plain


def periods(certificate: Certificate, *, ax: Axes | None = None) -> Axes:
    """A bar for each period, under the line of the bound."""
    ax = axes_or_new(ax)
    places = range(len(certificate.periods))
    ax.bar(places, [period.risk for period in certificate.periods], color=BLUE, label="measured")
    ax.axhline(certificate.bound, color=GREEN, linestyle="--", label="bound")
    starts = [plain(period.start, 19) for period in certificate.periods]
    ax.set_xticks(places, starts, rotation=25, ha="right")
    ax.set(xlabel="start of the period", ylabel="error" if certificate.is_rate else "mean loss")
    if certificate.is_rate:
        ax.yaxis.set_major_formatter(percent())
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    return ax
