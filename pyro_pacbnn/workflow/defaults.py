"""The settings of a run: defaults that suit the data, or a recipe, and then the user's options."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyro_pacbnn.data.named import DataSet
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.workflow.backbones import DEFAULT_FOR_TEXT
from pyro_pacbnn.workflow.inputs import Opened
from pyro_pacbnn.workflow.networks import is_table_network
from pyro_pacbnn.workflow.priors import parse_prior
from pyro_pacbnn.workflow.recipes import RECIPES, RESPLIT_CHOICES, choices_after
from pyro_pacbnn.workflow.settings import Settings, Training, UsageError

# The defaults were picked with the named data sets in view, so a run on one of those pays for
# a grid that holds every candidate: 4 values each of the network, the input scaling, the prior's
# share, its scale, and its epochs, batch size, learning rate and weight decay.
TUNED_CHOICES = 4**8
TABLE_STEPS = 3000


# Options that ask for a posterior to be trained on the bound's examples, and those that only a
# certificate of drawn weights has a use for by default.
_OF_AN_UPDATE = {"objective", "epochs", "lr", "batch_size"}
_OF_DRAWN_WEIGHTS = {"passes", "further_losses"}


def choose_settings(
    opened: Opened, recipe: str | None, options: Mapping[str, Any], prefer_ensemble: bool = True
) -> Settings:
    """`options` holds the command's options that were given, named as in `Settings`."""
    changes = dict(options)
    if "prior" in changes:
        changes["prior"], scale = parse_prior(changes["prior"])
        if scale is not None:
            changes["prior_scale"] = scale
    if recipe is None and not isinstance(opened, DataSet) and opened.options.text:
        changes.setdefault("backbone", DEFAULT_FOR_TEXT)
    if recipe is None and "backbone" in changes:
        base = _for_features(opened, changes.get("prior", "split"))
    elif recipe is None:
        base = _defaults(opened, changes.get("prior", "split"), changes.get("net"))
    else:
        base = _recipe(opened, recipe)
        keeps_its_split = base.prior == "split" and isinstance(opened, DataSet)
        if keeps_its_split and changes.get("seed", base.seed) != base.seed:
            changes.setdefault("split_seed", base.seed)  # The recipe was tuned within that split.
        base = replace(base, choices=choices_after(base, changes))
    is_split = changes.get("prior", base.prior) == "split"
    updates = bool(recipe or not is_split or changes.keys() & _OF_AN_UPDATE)
    if prefer_ensemble and not updates and not changes.keys() & _OF_DRAWN_WEIGHTS:
        changes.setdefault("predictor", "ensemble")
    if changes.get("predictor") == "ensemble":
        base = replace(base, updates=updates, inequality="kl", passes=None)
        if is_split and recipe is None and "prior_scale" not in changes:
            base = _with_bayesian_prior(base, opened, changes)
    if changes.get("prior", base.prior) != base.prior:
        changes.setdefault("prior_scale", None)
    _refuse_unused(opened, changes.get("prior", base.prior), changes)
    training = {
        name: changes.pop(name) for name in ("epochs", "batch_size", "lr") if name in changes
    }
    prior_epochs = changes.pop("prior_epochs", base.prior_training.epochs)
    return replace(
        base,
        training=replace(base.training, **training),
        prior_training=replace(base.prior_training, epochs=prior_epochs),
        choices=base.choices * changes.pop("choices", 1),
        **changes,
    )


def _with_bayesian_prior(base: Settings, opened: Opened, changes: Mapping[str, Any]) -> Settings:
    base = replace(base, prior_scale=None, prior_weight_decays=())
    if changes.get("net", base.net).partition(":")[0] == "bn-cnn":
        # A random body would cost twenty passes for each prediction, and add no accuracy.
        point = _defaults(opened, "split", None).prior_training
        training = replace(point, epochs=point.epochs * 4 // 3, options={"kl_weight": 0.1})
        return replace(base, bayesian="head", prior_training=training)
    rows = _rows(opened)
    aside = 0 if opened.test is not None else changes.get("test_fraction", base.test_fraction)
    if "backbone" in changes:
        return _for_a_table(base, rows * (1 - aside), {"fraction": base.fraction, **changes})
    if is_table_network(changes.get("net", "table")) and _is_table(opened):
        return replace(_for_a_table(base, rows * (1 - aside), changes), net="table")
    epochs = round((3000 if rows < 2000 else 6000) / math.ceil(base.fraction * rows / 128))
    return replace(base, bayesian="*", prior_training=Training(epochs=min(max(epochs, 12), 600)))


def _is_table(opened: Opened) -> bool:
    return not isinstance(opened, DataSet) and isinstance(opened.inputs, Table)


def _for_a_table(base: Settings, rows: float, changes: Mapping[str, Any]) -> Settings:
    # The bound's margin shrinks with the root of its rows, so a large table can spare more.
    share = round(min(max(0.5 + 0.125 * math.log10(max(rows, 1) / 200), 0.5), 0.75), 2)
    share = changes.get("fraction", share)
    steps_in_epoch = max(1, math.ceil(share * rows / 128))
    epochs = min(max(round(TABLE_STEPS / steps_in_epoch), 6), 600)
    training = Training(epochs=epochs)
    return replace(base, fraction=share, bayesian="*", prior_training=training)


def _refuse_unused(opened: Opened, prior: str, changes: Mapping[str, Any]) -> None:
    if "prior_epochs" in changes and prior != "split":
        raise UsageError("--prior-epochs applies to --prior split only.")
    if "test_fraction" in changes and opened.test is not None:
        raise UsageError("--test-fraction does not apply: this data has its own test set.")
    nothing_fitted = isinstance(opened, DataSet) and opened.task == "classification"
    if "fraction" in changes and prior != "split" and nothing_fitted:
        raise UsageError("--fraction does not apply: with this prior every example is counted.")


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
    base = _by_size(_rows(opened), False, prior, None)
    return replace(base, net="linear", choices=TUNED_CHOICES if opened.name else 1)


def _rows(opened: Opened) -> int:
    if not isinstance(opened, DataSet):
        return len(opened)
    assert opened.train is not None
    return len(opened.train[1])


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
