"""Which method a run's options choose, and which options would have no effect under it."""

from collections.abc import Mapping
from typing import Any

from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.named_sets import Opened, fits_an_encoder
from pyro_pacbnn.workflow.settings import METHODS, Settings


def choose_method(options: Mapping[str, Any], recipe: Settings | None) -> str:
    """The one that is named, or else PAC-Bayes if an option needs it, or else the hold-out."""
    named = options.get("method")
    if named not in (None, *METHODS):
        raise UsageError(f"{setting('method')} must be {' or '.join(METHODS)}.")
    if recipe is not None and named not in (None, recipe.method):
        raise UsageError(f"This recipe has {setting('method', recipe.method)}, and no other.")
    method = named or (recipe and recipe.method)
    needing = _of_pac_bayes_alone(options)
    if method == "holdout" and needing:
        chosen = setting("method", "holdout") if named else "this recipe, whose method is holdout"
        raise UsageError(f"{needing[0]} is for PAC-Bayes, and does not go with {chosen}.")
    asks_for_nll = "further_losses" in options and options.get("predictor") != "ensemble"
    return method or ("pac-bayes" if needing or asks_for_nll else "holdout")


def refuse_unused(opened: Opened, settings: Settings, options: Mapping[str, Any]) -> None:
    """`settings` are those that the options led to."""
    if "prior_epochs" in options and settings.prior != "split":
        raise UsageError(f"{setting('prior_epochs')} applies to {setting('prior', 'split')} only.")
    if settings.method == "holdout" and {"epochs", "prior_epochs"} <= options.keys():
        raise UsageError(
            f"The hold-out method trains once, so give {setting('epochs')} without "
            f"{setting('prior_epochs')}. For an update on the counted rows, add "
            f"{setting('method', 'pac-bayes')}."
        )
    if "passes" in options and settings.predictor in ("ensemble", "draw"):
        raise unused_passes()
    if "smoothing" in options and "nll" not in settings.further_losses:
        raise UsageError(f"{setting('smoothing')} applies to {setting('further_losses')} only.")
    if "test_fraction" in options and opened.test is not None:
        raise UsageError(
            f"{setting('test_fraction')} does not apply: this data has its own test set."
        )
    if "fraction" in options and settings.prior != "split" and not fits_an_encoder(opened):
        raise UsageError(
            f"{setting('fraction')} does not apply: with this prior every example is counted."
        )


def unused_passes() -> UsageError:
    return UsageError(
        f"{setting('passes')} applies to {setting('predictor', 'gibbs')} only: one fixed model is "
        "measured exactly, in one pass."
    )


def _of_pac_bayes_alone(options: Mapping[str, Any]) -> list[str]:
    """Each such option, as the user wrote it."""
    given = [setting(name) for name in ("objective", "passes") if name in options]
    if options.get("predictor") in ("gibbs", "draw"):
        given.append(setting("predictor", options["predictor"]))
    if options.get("prior", "split") != "split":
        given.append(setting("prior", options["prior"]))
    return given
