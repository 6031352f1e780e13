"""Train each candidate in the same way, and gather their rows."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar

import pandas as pd
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from pyro_pacbnn._arviz import FEWEST_DRAWS
from pyro_pacbnn._checks import require_count, require_probability
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.data.frames import column_names, frame_of, in_order
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.bnn import BNN, DEFAULT_PRIOR, LikelihoodSpec, PriorSpec
from pyro_pacbnn.model.dry_run import matched, require_bnn, require_targets_fit
from pyro_pacbnn.model.guides import GuideFactory
from pyro_pacbnn.report.comparison.measures import Measures, Row
from pyro_pacbnn.training.defaults import default_epochs
from pyro_pacbnn.training.fitting import fit
from pyro_pacbnn.training.loop import choose_device

_COLUMNS = (
    *("elbo", "elbo_se", "evidence_bound", "test_nll", "test_error", "test_rmse", "certificate"),
    *("predictor", "kl", "prior_price", "estimate", "estimate_diverges", "corrected_estimate"),
    *("loo", "loo_se", "loo_verdict", "note"),
)


class Comparison(pd.DataFrame):
    """The table that `compare` gives: a DataFrame with a row for each name.

    Attributes:
        models: The trained `BNN` of each row that has one.
        certificates: The `Certificate` of each row that has one.
    """

    _metadata: ClassVar[list[str]] = ["models", "certificates"]
    models: dict[str, BNN]
    certificates: dict[str, Certificate]

    @property
    def _constructor(self) -> type["Comparison"]:
        return Comparison


def compare(
    net: nn.Module | None,
    data: Data,
    *,
    priors: Mapping[str, PriorSpec] | None = None,
    guides: Mapping[str, str | GuideFactory] | None = None,
    models: Mapping[str, BNN] | None = None,
    test: Data | None = None,
    likelihood: LikelihoodSpec = None,
    loss: str | Loss | None = None,
    delta: float = 0.05,
    choices: int = 1,
    groups: Any = None,
    independent: bool = False,
    draws: int = 100,
    seed: int = 0,
    progress: bool = True,
    **training: Any,
) -> Comparison:
    """Train a network under several priors or guides, with one budget and one seed, and tabulate.

    Choose the best predictions by `test_nll`, and the best guarantee by `certificate`. The `elbo`
    says which prior and guide together explain the data best. Never choose by the estimates:
    they are about the gap between test and training loss, which is least for a model that has
    learned nothing. Use `loo` only where `loo_verdict` allows it, which for a network is rare.

    Args:
        net: The network. It is not changed, and may be None if only `models` are compared.
        data: The training data.
        priors: Priors by name, each as for `BNN`.
        guides: Guides by name. With `priors` too, each pair gets a row, named "prior, guide".
        models: Models by name that were trained on `data`. They are measured as they are.
        test: Examples that no model has seen.
        likelihood: As for `BNN`.
        loss: The certified loss. By default the error rate, or for a regression a `Tolerance` of
            half the standard deviation of the test targets.
        delta: The probability that any of the certificates fails. Each of J rows gets delta / J,
            so you may pick one after seeing them all.
        choices: As in `certify`, for choices that you made before this table.
        groups: As in `certify`.
        independent: As in `certify`.
        draws: Networks that are drawn from each posterior. Each costs a pass over the data.
        seed: Seeds each model, its training and its measurements.
        progress: Show a progress bar.
        **training: Arguments of `fit`, such as `epochs`, which all rows share.

    Returns:
        A row for each name. `elbo`, with its Monte Carlo error `elbo_se`, and the tighter,
        importance-weighted `evidence_bound` estimate lower bounds on the log evidence, in nats.
        `test_nll` and `test_error` or `test_rmse` are those of the average prediction.
        `certificate` bounds the loss of the `predictor`: `"gibbs"`, or `"draw"` where the KL can
        only be sampled. `kl` and `prior_price` are as in `kl`; `estimate`, `estimate_diverges` and
        `corrected_estimate` as in `gradient_bound`; and `loo` and `loo_se` as in `diagnostics.loo`.
        `note` has any advice on training, and says why a figure is missing.

    Raises:
        Exception: What training raised, if it failed for every row.
    """
    require_probability("delta", delta)
    require_count("choices", choices)
    require_count("draws", draws, least=FEWEST_DRAWS)
    if "checkpoint" in training:
        raise ValueError("one checkpoint cannot serve several models: fit each, and pass models=")
    candidates = _candidates(_named("priors", priors), _named("guides", guides))
    models = _named("models", models)
    _check_rows(net, candidates, models)
    _require_apart(data, test)
    rows = {name: Row() for name in candidates} | {name: Row(model=m) for name, m in models.items()}
    certifying: dict[str, Any] = {"choices": choices, "groups": groups, "independent": independent}
    certifying["delta"] = delta / len(rows)
    measures = Measures(
        data=data, test=test, loss=loss, certifying=certifying, draws=draws, seed=seed
    )
    if training.get("objective") == "certificate":
        training["loss"] = loss
    if training.get("kl_weight") == "auto" and training.get("validation") is None:
        training["groups"] = groups
    training |= {"seed": seed, "progress": progress}

    bar = tqdm(rows.items(), disable=not progress, unit="model", leave=False)
    for name, row in bar:
        bar.set_description(name)
        if net is not None and name in candidates:
            with row.trying("model"):
                prior, guide = candidates[name]
                row.model = _trained(
                    BNN(net, prior, likelihood, guide, seed=seed), data, test, training
                )
        if row.model is not None:
            measures.fill(row, row.model)
        if row.certificate is not None:
            row.certificate = row.certificate.as_one_of(len(rows), delta)
    return _table(rows)


def _named(argument: str, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f'{argument} must be a dict by name, such as {{"mine": ...}}')
    return given


def _candidates(priors: Mapping[str, Any], guides: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The prior and the guide of each row that is to be trained."""
    if not guides:
        return {name: (prior, "mean-field") for name, prior in priors.items()}
    if not priors:
        return {name: (DEFAULT_PRIOR, guide) for name, guide in guides.items()}
    return {f"{p}, {g}": (priors[p], guides[g]) for p, g in product(priors, guides)}


def _check_rows(net: object, candidates: Mapping[str, Any], models: Mapping[str, BNN]) -> None:
    if not candidates and not models:
        raise ValueError("there is nothing to compare: pass priors=, guides= or models=")
    if candidates and (isinstance(net, BNN) or not isinstance(net, nn.Module)):
        raise TypeError("net must be a plain module. Pass a BNN that is trained in models=")
    if shared := candidates.keys() & models.keys():
        raise ValueError(f"two rows are named {min(shared)!r}: rename one")
    for model in models.values():
        require_bnn(model)


def _require_apart(data: Data, test: Data | None) -> None:
    if test is None:
        return
    if (frame := frame_of(test)) is not None and isinstance(test, tuple | list):
        test = (in_order(frame, column_names(data)), test[1])  # As each model will read it.
    if shared := Seen.of(as_examples(data)).shared_with(Seen.of(as_examples(test))):
        raise DataError(
            f"{shared:,} of the test examples are in the training data too, and repeats in the "
            "data do not explain that. Pass examples that no model has seen, or leave test out"
        )


def _trained(bnn: BNN, data: Data, test: Data | None, training: dict[str, Any]) -> BNN:
    bnn.to(choose_device(training.get("device", "auto")))
    bnn.columns = column_names(data)
    if test is not None:  # Before the training, and not after it.
        require_targets_fit(bnn, *as_examples(matched(bnn, test)).take(slice(8)))
    options = dict(training)
    if options.get("epochs") is None:  # `fit` would give some kinds of prior fewer.
        size = data.batch_size if isinstance(data, DataLoader) else options.get("batch_size")
        steps = math.ceil(len(as_examples(matched(bnn, data))) / (size or 128))
        options["epochs"] = default_epochs(bnn, steps)
    fit(bnn, data, **options)
    return bnn


def _table(rows: Mapping[str, Row]) -> Comparison:
    models = {name: row.model for name, row in rows.items() if row.model is not None}
    if not models:  # The cause is then in the data or the options, and not in one prior.
        raise next(row.failure for row in rows.values() if row.failure)
    records = [row.figures | {"note": " ".join(row.notes)} for row in rows.values()]
    found = {column for record in records for column in record}
    columns = [name for name in _COLUMNS if name in found or not name.startswith("test_")]
    table = Comparison(records, pd.Index(rows, name="name"), columns)
    table.models = models
    table.certificates = {name: row.certificate for name, row in rows.items() if row.certificate}
    return table
