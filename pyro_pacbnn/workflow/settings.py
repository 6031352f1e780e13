"""Everything that decides a run besides its data, as plain values. A recipe is a named instance."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pyro_pacbnn._records import from_stored
from pyro_pacbnn.certificates.losses.regression import tolerance_loss
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.vocabulary import setting

FURTHER_LOSSES = ("nll",)
METHODS = ("holdout", "pac-bayes")


@dataclass(frozen=True, kw_only=True)
class Training:
    """The keywords of one call to `fit` or `fit_prior`. None keeps that function's default.

    Attributes:
        augment: Names in `pyro_pacbnn.augment` with their keywords, applied in order to images
            in [0, 1]: `{"Affine": {"shift": 4, "flip": True}}`.
        options: Any further keywords.
    """

    epochs: int
    batch_size: int = 128
    optimizer: str | None = None
    lr: float | None = None
    weight_decay: float | None = None
    augment: dict[str, dict[str, Any]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def keywords(self) -> dict[str, Any]:
        """All but `augment`, which has to be built first."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        del given["augment"], given["options"]
        return given | self.options


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. A stored run that lacks one of them ran with its default.

    Attributes:
        net: A name in `networks.NETWORKS` with its sizes (`mlp:100,100`), or `file.py:name`.
        backbone: The pretrained network that turns the images, or the columns of text, into inputs.
        subset: Use only this many of a named set's first training and test examples.
        features: A name in `networks.FEATURES`: a fixed map without parameters, applied to
            the inputs once instead of in every epoch.
        prior: `split` (trained on part of the data), `gaussian` (data-free, centred on the
            initialisation), another name in `priors.PRIORS`, or `file.py:name`.
        prior_scale: One scale, or one per pattern of parameter names, where None leaves a layer
            deterministic. A split prior without a scale chooses one on its own part of the data.
        fraction: The share of the training examples that shapes the prior and the preprocessing,
            and is left out of n. Unused when neither is fitted.
        test_fraction: The share of a file that is set aside, unless it has its own test set.
            The hold-out method sets none aside by default.
        input_mean: A constant taken off the pixels of a named data set.
        input_scale: A constant that they are then divided by.
        prior_training: How a split prior is trained.
        bayesian: The layers of which a split prior is the posterior, as a pattern of names. With
            None it is a Gaussian around one trained network.
        prior_weight_decays: Candidates for its weight decay. Each is tried on the prior's rows.
        updates: Whether a posterior is trained at all, on the bound's examples too.
        training: How the posterior is trained.
        objective: The posterior's objective.
        init_scale: The posterior's scale at the start. None keeps the default of `BNN`.
        predictor: `ensemble`, `gibbs` or `draw`. None is `gibbs`, or `draw` for a sampled KL.
        claims: Each as a text, such as `recall:ill=0.9`. An estimator, which stores no
            settings, may add objects.
        group: The column that names each row's subject.
        time: The column that gives each row's time, or `row-order`.
        distinct: Whether to keep only one of each set of equal rows.
        independent: The user's word that the rows are independent, which skips their check.
        inequality: As in `certify`.
        delta: The total failure probability of each certificate.
        passes: Monte Carlo passes over the data. None keeps the default of `certify`.
        choices: The size of the grid that these settings were picked from, with the data in view.
        further_losses: Losses that get a certificate of their own, beside the 0-1 loss.
        smoothing: The floor under the probabilities in the `nll` certificate.
        tolerance: Regression: certify how often the error exceeds this, in the target's units, or
            as a share of the true value such as `10%`.
        cap: Regression: certify the mean of the squared errors, each capped at this.
        target_range: Regression: certify the mean squared error of a target known to lie here.
        transform: Regression: `auto` may learn the target on a logarithmic scale, and `none` never
            does. None is the plain Gaussian of format 7 and earlier, with one noise for all rows.
        precision: That of training, as in `fit`.
        seed: The seed of the splits, the initialisation, training and certification.
        split_seed: That of a named set's split, if it is another.
    """

    net: str = "mlp:100"
    backbone: str | None = None
    subset: tuple[int, int] | None = None
    features: str | None = None
    prior: str = "split"
    prior_scale: float | dict[str, float | None] | None = None
    fraction: float = 0.5
    test_fraction: float = 0.2
    input_mean: float = 0.0
    input_scale: float = 1.0
    prior_training: Training = field(default_factory=lambda: Training(epochs=20))
    bayesian: str | None = None
    prior_weight_decays: tuple[float, ...] = ()
    updates: bool = True
    training: Training = field(default_factory=lambda: Training(epochs=10))
    objective: str = "certificate"
    init_scale: float | None = None
    predictor: str | None = None
    claims: tuple[Any, ...] = ()
    group: str | None = None
    time: str | None = None
    distinct: bool = False
    independent: bool = False
    inequality: str = "kl"
    delta: float = 0.05
    passes: int | None = None
    choices: int = 1
    further_losses: tuple[str, ...] = ()
    smoothing: float = 1e-4
    tolerance: float | str | None = None
    cap: float | None = None
    target_range: tuple[float, float] | None = None
    transform: str | None = None
    precision: str = "float32"
    seed: int = 0
    split_seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("delta", "fraction", "smoothing"):
            _require(0 < getattr(self, name) < 1, name, "lie between 0 and 1")
        _require(0 <= self.test_fraction < 1, "test_fraction", "be at least 0 and below 1")
        for name in ("passes", "choices", "cap", "input_scale", "init_scale"):
            value = getattr(self, name)
            _require(value is None or 0 < value < math.inf, name, "be positive")
        if self.tolerance is not None:
            tolerance_loss(self.tolerance)
        _require(self.transform in (None, "auto", "none"), "transform", "be auto or none")
        training = self.training if self.updates else self.prior_training
        _require(training.epochs >= 1, "epochs", "be at least 1")
        _require(self.prior_training.epochs >= 1, "prior_epochs", "be at least 1")
        _require(training.batch_size >= 1, "batch_size", "be at least 1")
        _require(training.lr is None or 0 < training.lr < math.inf, "lr", "be positive")
        _require(self.objective in ("certificate", "elbo"), "objective", "be certificate or elbo")
        _require(self.precision in ("float32", "bfloat16"), "precision", "be float32 or bfloat16")
        predictors = (None, "ensemble", "gibbs", "draw")
        _require(self.predictor in predictors, "predictor", "be ensemble, gibbs or draw")
        if self.claims and self.predictor != "ensemble":
            raise UsageError(
                f"{setting('claims')} is about the ensemble, and your other options choose a "
                "certificate of drawn weights. Leave them out, or give "
                f"{setting('predictor', 'ensemble')}."
            )
        if self.time is not None and (self.updates or self.test_fraction):
            raise UsageError(
                f"{setting('time')} trains on the past alone and counts a later period, so it "
                f"needs {setting('method', 'holdout')}, and no {setting('test_fraction')}."
            )
        _require(set(self.further_losses) <= set(FURTHER_LOSSES), "further_losses", "be nll")
        if self.target_range is not None:
            low, high = self.target_range
            _require(
                -math.inf < low < high < math.inf,
                "target_range",
                "be two finite numbers, low first",
            )
        if sum(value is not None for value in (self.tolerance, self.cap, self.target_range)) > 1:
            raise UsageError(
                f"Give only one of {setting('tolerance')}, {setting('cap')} and "
                f"{setting('target_range')}."
            )

    @property
    def method(self) -> str:
        """PAC-Bayes if the model learns from the counted rows too, and otherwise the hold-out."""
        return "pac-bayes" if self.updates else "holdout"

    def tuned(self, **changes: Any) -> "Settings":
        """With these changes to the method's own training: the update, or the only one."""
        if self.updates:
            return replace(self, training=replace(self.training, **changes))
        return replace(self, prior_training=replace(self.prior_training, **changes))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Settings":
        return from_stored(cls, stored, "The settings' record")


def _require(holds: bool, name: str, rule: str) -> None:
    if not holds:
        raise UsageError(f"{setting(name)} must {rule}.")
