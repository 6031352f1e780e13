"""The settings of a run: defaults that suit the data, or a recipe, and then the user's options."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyro_pacbnn.data.named import DataSet
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.backbones import DEFAULT_FOR_TEXT
from pyro_pacbnn.workflow.methods import choose_method, refuse_unused
from pyro_pacbnn.workflow.named_sets import Opened, size_of
from pyro_pacbnn.workflow.networks import is_committee, is_table_network
from pyro_pacbnn.workflow.priors import parse_prior
from pyro_pacbnn.workflow.recipes import RECIPES, RESPLIT_CHOICES, choices_after
from pyro_pacbnn.workflow.settings import Settings, Training

# The defaults were picked with the named data sets in view, so a run on one of those pays for
# a grid that holds every candidate: 4 values each of the network, the input scaling, the prior's
# share, its scale, and its epochs, batch size, learning rate and weight decay.
TUNED_CHOICES = 4**8
TABLE_STEPS = 3000
# Each kind in a committee trains for this many steps, and beyond this many rows by their root.
_COMMITTEE_STEPS = 500
_ROWS_OF_THOSE_STEPS = 500
# From this many rows in the first part, one wide network gains more than several narrow ones.
_ROWS_FOR_A_WIDE_MEMBER = 4000
_TRAINING_OPTIONS = ("epochs", "batch_size", "lr")


def choose_settings(opened: Opened, recipe: str | None, options: Mapping[str, Any]) -> Settings:
    """`options` are those that the user gave, named as in `Settings` or in `Training`."""
    changes = dict(options)
    if "prior" in changes:
        changes["prior"], scale = parse_prior(changes["prior"])
        if scale is not None:
            changes["prior_scale"] = scale
    named = None if recipe is None else _recipe(opened, recipe)
    method = choose_method(changes, named)
    changes.pop("method", None)
    if named is None:
        base = _by_the_data(opened, method, changes)
    else:
        base = _within_its_split(named, opened, changes)
    if changes.get("predictor") == "ensemble":
        base = replace(base, inequality="kl", passes=None)
    if changes.get("prior", base.prior) != base.prior:
        changes.setdefault("prior_scale", None)

    tuning = {name: changes.pop(name) for name in _TRAINING_OPTIONS if name in changes}
    first_part = {"epochs": changes.pop("prior_epochs")} if "prior_epochs" in changes else {}
    settings = replace(
        base,
        prior_training=replace(base.prior_training, **first_part),
        choices=base.choices * changes.pop("choices", 1),
        **changes,
    ).tuned(**tuning)
    refuse_unused(opened, settings, options)
    if is_committee(settings.net) and (settings.updates or settings.prior_scale is not None):
        raise UsageError(
            f"{setting('net', settings.net)} has priors of its own, and is for "
            f"{setting('method', 'holdout')}. With these options use {setting('net', 'table')}."
        )
    return settings


def first_share(rows: float) -> float:
    """The bound's margin shrinks with the root of its rows, so a large table can spare more."""
    return round(min(max(0.5 + 0.125 * math.log10(max(rows, 1) / 200), 0.5), 0.75), 2)


def _by_the_data(opened: Opened, method: str, changes: dict[str, Any]) -> Settings:
    prior = changes.get("prior", "split")
    # A squared error is least at the mean, which a model on another scale would not predict.
    wants_means = changes.get("cap") or changes.get("target_range")
    changes.setdefault("transform", "none" if wants_means else "auto")
    if isinstance(opened, Source) and opened.options.text:
        changes.setdefault("backbone", DEFAULT_FOR_TEXT)
    if "backbone" in changes:
        base = _for_features(opened, prior)
    else:
        base = _defaults(opened, prior, changes.get("net"))
    if method == "holdout":
        # Its counted rows are a test set already.
        base = replace(base, updates=False, test_fraction=0.0)
        changes.setdefault("predictor", "ensemble")
    if changes.get("predictor") == "ensemble" and prior == "split" and "prior_scale" not in changes:
        return _with_bayesian_prior(base, opened, changes)
    return base


def _within_its_split(recipe: Settings, opened: Opened, changes: dict[str, Any]) -> Settings:
    """A recipe was tuned within one split, which another seed therefore keeps."""
    keeps_its_split = recipe.prior == "split" and isinstance(opened, DataSet)
    if keeps_its_split and changes.get("seed", recipe.seed) != recipe.seed:
        changes.setdefault("split_seed", recipe.seed)
    return replace(recipe, choices=choices_after(recipe, changes))


def _with_bayesian_prior(base: Settings, opened: Opened, changes: Mapping[str, Any]) -> Settings:
    base = replace(base, prior_scale=None, prior_weight_decays=())
    if changes.get("net", base.net).partition(":")[0] == "bn-cnn":
        # A random body would cost twenty passes for each prediction, and add no accuracy.
        point = _defaults(opened, "split", None).prior_training
        training = replace(point, epochs=point.epochs * 4 // 3, options={"kl_weight": 0.1})
        return replace(base, bayesian="head", prior_training=training)
    rows = size_of(opened)
    aside = 0 if opened.test is not None else changes.get("test_fraction", base.test_fraction)
    kept = rows * (1 - aside)
    if "backbone" in changes:
        return _for_a_table(base, kept, changes.get("fraction", base.fraction))
    is_table = isinstance(opened, Source) and isinstance(opened.inputs, Table)
    if is_table and is_table_network(changes.get("net", "table")):
        share = changes.get("fraction", first_share(kept))
        if base.method == "holdout" and is_committee(changes.get("net", "committee")):
            return _for_a_committee(base, kept, share)
        # An update pays for each weight that it moves, so it takes a single network.
        return replace(_for_a_table(base, kept, share), net="table")
    epochs = round((3000 if rows < 2000 else 6000) / math.ceil(base.fraction * rows / 128))
    return replace(base, bayesian="*", prior_training=Training(epochs=min(max(epochs, 12), 600)))


def _for_a_table(base: Settings, rows: float, share: float) -> Settings:
    steps_in_epoch = max(1, math.ceil(share * rows / 128))
    epochs = min(max(round(TABLE_STEPS / steps_in_epoch), 6), 600)
    return replace(base, fraction=share, bayesian="*", prior_training=Training(epochs=epochs))


def _for_a_committee(base: Settings, rows: float, share: float) -> Settings:
    first_part = share * rows
    net = "committee" if first_part < _ROWS_FOR_A_WIDE_MEMBER else "committee:3,256,1"
    steps = _COMMITTEE_STEPS * math.sqrt(max(1, first_part / _ROWS_OF_THOSE_STEPS))
    epochs = max(round(steps / max(1, math.ceil(first_part / 128))), 6)
    training = Training(epochs=epochs)
    return replace(base, net=net, fraction=share, bayesian="*", prior_training=training)


def _recipe(opened: Opened, name: str) -> Settings:
    recipes = RECIPES.get(opened.name, {})
    if name not in recipes:
        known = "; ".join(f"{data}: {', '.join(names)}" for data, names in RECIPES.items())
        raise UsageError(f"There is no recipe {name!r} for this data. The recipes are {known}.")
    return recipes[name]


def _defaults(opened: Opened, prior: str, net: str | None) -> Settings:
    if not isinstance(opened, DataSet):
        inputs = opened.inputs
        images = isinstance(inputs, tuple) or (
            isinstance(inputs, np.ndarray) and _is_images(inputs)
        )
        return _by_size(len(opened), images, prior, net)
    assert opened.train is not None
    x = opened.train[0]
    # The defaults for images come from the recipes, and so from their larger grid.
    choices = RESPLIT_CHOICES if _is_images(x) else TUNED_CHOICES
    settings = replace(_by_size(len(x), _is_images(x), prior, net), choices=choices)
    if opened.task == "regression":
        return settings
    mean, scale = (0.5, 0.25) if x.shape[1] == 3 else (0.15, 0.3)
    return replace(settings, input_mean=mean, input_scale=scale)


def _for_features(opened: Opened, prior: str) -> Settings:
    """A backbone's features need only a linear layer."""
    base = _by_size(size_of(opened), False, prior, None)
    return replace(base, net="linear", choices=TUNED_CHOICES if opened.name else 1)


def _is_images(x: Any) -> bool:
    return x.ndim == 4 and min(x.shape[2:]) >= 8


def _by_size(rows: int, images: bool, prior: str, net: str | None) -> Settings:
    batch_size = 32 if rows < 5000 else 128

    def training(steps: int, share: float, least: int, **more: Any) -> Training:
        """About `steps` steps, so that small data gets more epochs."""
        epochs = round(steps / math.ceil(share * rows / batch_size))
        return Training(epochs=min(max(epochs, least), 100), batch_size=batch_size, **more)

    if prior != "split":
        return Settings(
            prior=prior,
            prior_scale=0.04 if images and prior == "gaussian" else None,
            fraction=min(0.2, 2000 / rows),
            training=training(2000, 1.0, least=10, options={"warmup": 1}),
        )
    if images and net is None:
        # Only the last layer is random: near a trained prior the others would add cost, not gain.
        return Settings(
            net="bn-cnn:16",
            prior_scale={"head": 0.005, "*": None},
            prior_training=training(600, 0.5, least=3, optimizer="muon"),
            training=Training(epochs=1, batch_size=batch_size, optimizer="whitened-adam", lr=0.003),
            # With a KL near 0, Catoni's pays log 25 where the other pays log(2 sqrt(n)).
            inequality="catoni" if rows >= 2000 else "kl",
            passes=math.ceil(2_000_000 / rows),
        )
    return Settings(
        prior_training=training(1000, 0.5, least=8),
        # Small noisy tables need a strong decay and smooth ones a weak one.
        prior_weight_decays=(0.05, 1.0, 5.0) if 100 <= rows < 20_000 and not images else (),
        training=training(300, 0.5, least=2),
    )
