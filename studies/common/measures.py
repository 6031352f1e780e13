"""The cells that measure a trained model."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pyro_pacbnn as pb
from studies.common.data import load, subset
from studies.common.exports import exported
from studies.common.models import Model, restore
from studies.runner import Result

# More than the number of priors in these studies: 4 scales x 6 networks x 2 input scalings.
CHOICES = 64
FIT_COLUMNS = ("train loss", "test loss", "train acc. %", "test acc. %", "gen. loss")
BOUND_COLUMNS = (
    "KL",
    "observed gap",
    "printed bound",
    "diverges",
    "corrected estimate",
    "Gibbs test error",
    "certificate",
)


@dataclass(frozen=True)
class Effort:
    """How many weight draws a measurement takes, and on how many examples (None: all)."""

    draws: int
    examples: int | None

    def __str__(self) -> str:
        return "all" if self.examples is None else f"{self.examples:,} random"


def score(*, model: Model, trained: Result, effort: Effort, mc_dropout: bool = False) -> Result:
    """Loss, accuracy and calibration on the whole test set and `effort`'s training examples."""
    bnn, splits = restore(model, trained, mc_dropout=mc_dropout), load(model.data)
    table = pb.evaluate(
        bnn,
        splits.test,
        train=subset(splits.train, effort.examples, model.seed),
        draws=effort.draws if model.sigma or mc_dropout else 1,
        seed=model.seed,
    )
    value = table.set_index(["data", "predictor", "metric"])["value"].to_dict()
    regression = model.data.name == "boston"

    def loss(split: str, predictor: str) -> float:
        if regression:
            return value[split, predictor, "rmse"] ** 2 * splits.loss_unit
        return value[split, predictor, "nll"]

    result = {
        "train loss": loss("train", "average"),
        "test loss": loss("test", "average"),
        "gen. loss": loss("test", "average") - loss("train", "average"),
        "observed gap": loss("test", "gibbs") - loss("train", "gibbs"),
        "KL": pb.kl(bnn).value if model.sigma else None,
        "objective": trained["history"]["objective"][-1],
        "objective by epoch": trained["history"]["objective"],
    }
    if model.tempered:
        result["KL weight"] = trained["history"]["kl_weight"][-1]
    if regression:
        return result
    accuracy = {split: 100 * value[split, "average", "accuracy"] for split in ("train", "test")}
    return result | {
        "train acc. %": accuracy["train"],
        "test acc. %": accuracy["test"],
        "gen. acc. %": accuracy["train"] - accuracy["test"],
        "Gibbs test error": value["test", "gibbs", "error"],
        "ECE": value["test", "average", "ece"],
        "MCE": value["test", "average", "mce"],
    }


def estimates(*, model: Model, trained: Result, effort: Effort) -> Result:
    """Theorem 2 as printed and corrected, on test examples, and the posterior layer by layer."""
    bnn, splits = restore(model, trained), load(model.data)
    printed, corrected = (
        pb.gradient_bound(
            bnn,
            subset(splits.test, effort.examples, model.seed),
            form=form,
            draws=effort.draws,
            train_size=len(splits.train[1]),
            seed=model.seed,
        )
        for form in ("paper", "corrected")
    )
    layers = pb.diagnostics.layers(bnn, draws=effort.draws)
    layers = layers[layers["layer"].str.endswith("weight")]
    return {
        "printed bound": printed.gap * splits.loss_unit,
        "diverges": "yes" if printed.diverges else "no",
        "corrected estimate": corrected.gap * splits.loss_unit,
        "squared gradient": printed.gradient_norm,
        "curve": printed.curve.to_dict("list"),
        "layer means": [*layers["mean"]],
        "layer scales": [*layers["scale"]],
    }


def for_arviz(*, model: Model, trained: Result) -> Result:
    bnn = restore(model, trained)
    return exported(bnn, load(model.data).test, model.seed, model.data.stand_in)


def certificate(*, model: Model, trained: Result) -> Result:
    """A proven bound on the error rate, from one pass over the whole training set."""
    bnn, data = restore(model, trained), load(model.data).train
    certify = partial(pb.certify, bnn, data, choices=CHOICES, seed=model.seed)
    if model.prior:  # Where its KL has no proven bound, one drawn network still has a certificate.
        with suppress(pb.CertificateError):
            return {"certificate": certify(passes=1).bound}
        return {"certificate": certify(predictor="draw").bound}
    convolutional = model.depth is None and model.data.name in ("fashion-mnist", "cifar10")
    method = "shared-betting" if convolutional else "per-example"
    return {"certificate": certify(passes=1, mc_method=method).bound}
