"""Named settings that give the tightest certificates we know on the named data sets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyro_pacbnn.workflow.settings import Settings, Training

# A prior picked with the bound's examples in view must pay for every candidate. docs/records.md
# lists the axes of these grids. A recipe that leaves its grid needs a larger one.
DATA_FREE_CHOICES = 16**16
# Split recipes were tuned on the prior's part of their own split, but for the share, the width,
# the epochs and the inequality.
SPLIT_CHOICES = 4**3 * 2
RESPLIT_CHOICES = 8**12
# Four values each of the backbone and the prior's share, and where a subset is used, its size.
PRETRAINED_CHOICES = 4**2

_DELTA = 0.035


def choices_after(recipe: Settings, changes: Mapping[str, Any]) -> int:
    """The grid to pay for once a user's options are applied to a recipe.

    Another split puts examples that the recipe was tuned on into the bound.
    """
    decisive = changes.keys() & {"prior", "fraction"}
    if changes.get("split_seed") != recipe.seed:
        decisive |= changes.keys() & {"seed"}
    is_resplit = any(changes[name] != getattr(recipe, name) for name in decisive)
    return RESPLIT_CHOICES if recipe.prior == "split" and is_resplit else recipe.choices


def _data_free(*, epochs: int, lr: float, **model: Any) -> Settings:
    training = Training(
        epochs=epochs,
        batch_size=250,
        optimizer="whitened-adam",
        lr=lr,
        options={"warmup": epochs / 10},
    )
    return Settings(training=training, delta=_DELTA, passes=20, choices=DATA_FREE_CHOICES, **model)


def _split(*, width: int, fraction: float, epochs: int, lr: float, **affine: Any) -> Settings:
    return Settings(
        net=f"bn-cnn:{width}",
        prior_scale={"head": 0.005, "*": None},
        fraction=fraction,
        prior_training=Training(
            epochs=epochs, batch_size=128, optimizer="muon", lr=lr, augment={"Affine": affine}
        ),
        training=Training(epochs=1, batch_size=250, optimizer="whitened-adam", lr=0.003),
        inequality="catoni",  # Tighter than "kl" while the KL is near 0.
        delta=_DELTA,
        passes=200,
        choices=SPLIT_CHOICES,
    )


_LINEAR_ON_SCATTERING = _data_free(
    features="scattering",
    net="linear",
    prior="zero-gaussian",
    prior_scale=0.04,
    init_scale=0.04,
    epochs=20,
    lr=0.04,
)


def _head(backbone: str, *, epochs: int, subset: tuple[int, int] | None = None) -> Settings:
    """The command's defaults for a backbone, with their exact bound."""
    return Settings(
        backbone=backbone,
        net="linear",
        bayesian="*",
        prior_training=Training(epochs=epochs),
        updates=False,
        predictor="ensemble",
        delta=_DELTA,
        choices=PRETRAINED_CHOICES * (4 if subset else 1),
        subset=subset,
    )


_DINO = "facebook/dinov2-small"

RECIPES: dict[str, dict[str, Settings]] = {
    "mnist": {
        "data-free-mlp": _data_free(
            features="standardised",
            net="mlp:100",
            prior="gaussian",
            prior_scale=0.04,
            epochs=40,
            lr=0.06,
        ),
        "data-free-cnn": replace(
            _data_free(
                net="norm-cnn",
                prior="learned",
                prior_scale={"conv1": 0.02, "conv2": 0.005, "head": 0.04},
                epochs=20,
                lr=0.06,
            ),
            passes=10,
        ),
        "data-free": _LINEAR_ON_SCATTERING,
        "split-prior": replace(
            _split(width=32, fraction=0.6, epochs=24, lr=0.007, shift=2, rotate=12, zoom=0.12),
            further_losses=("nll",),
        ),
    },
    "mnist-binary": {
        "data-free": _data_free(
            features="scattering",
            net="mlp:30",
            prior="gaussian",
            prior_scale=0.04,
            epochs=15,
            lr=0.04,
        ),
    },
    "fashion-mnist": {
        "data-free": _LINEAR_ON_SCATTERING,
        "split-prior": _split(width=24, fraction=0.7, epochs=10, lr=0.01, shift=1, flip=True),
    },
    "cifar10": {
        "split-prior": _split(width=32, fraction=0.8, epochs=16, lr=0.01, shift=2, flip=True),
        "pretrained-split": _head(_DINO, epochs=64, subset=(20_000, 2000)),
        "pretrained-data-free": replace(
            _LINEAR_ON_SCATTERING,
            backbone=_DINO,
            subset=(20_000, 2000),
            features="standardised",
            training=replace(_LINEAR_ON_SCATTERING.training, epochs=100, options={"warmup": 10}),
        ),
    },
    "sst2": {"pretrained-split": _head("sentence-transformers/all-mpnet-base-v2", epochs=107)},
}
