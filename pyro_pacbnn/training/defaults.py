"""What `fit` chooses for the settings that its caller leaves open."""

import math
from dataclasses import dataclass

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.overrides import is_overridden
from pyro_pacbnn.storage.migrations import training_defaults
from pyro_pacbnn.training.checkpoints import FORMAT, Origin
from pyro_pacbnn.training.feeding import Stage
from pyro_pacbnn.training.options import Options

_MOST_STEPS = 6000
_FEWEST_STEPS = 1500
_SMALL_NETWORK = 20_000
_MOST_EPOCHS = 2000
_FEWEST_EPOCHS = 20
_ELBO_RATE = 0.05
# At the usual rate, a horseshoe's rare huge draws can shrink its scale to zero, or overflow.
_RATE_OF_PRODUCTS = 0.02
_LEAST_RATE_OF_FILTERS = 0.02
_SPREAD_INTERVAL = 4
_WORTH_RESTING = 100_000  # Random weights.


@dataclass(frozen=True)
class Pace:
    """How long and how fast a run trains.

    Attributes:
        warmup: The KL's ramp, in epochs.
        rate: The learning rate, if it is not the optimiser's own.
        spread_interval: The guide's spreads move on one step in this many.
    """

    epochs: int
    warmup: float
    rate: float | None
    spread_interval: int


def default_epochs(
    bnn: BNN, steps_in_epoch: int, is_long: bool = True, checkpoint_format: int = FORMAT
) -> int:
    """A small posterior needs many steps, and they are cheap. A large one learns in fewer."""
    weights = sum(parameter.numel() for parameter in bnn.net.parameters())
    long_steps = _MOST_STEPS * min(1.0, math.sqrt(_SMALL_NETWORK / weights))
    steps = max(_FEWEST_STEPS, long_steps if is_long else 0)
    most = training_defaults(checkpoint_format).most_epochs or _MOST_EPOCHS
    return min(max(round(steps / steps_in_epoch), _FEWEST_EPOCHS), most)


def choose_pace(
    bnn: BNN, steps_in_epoch: int, options: Options, origin: Origin, stage: Stage | None
) -> Pace:
    """A run that resumes keeps the defaults that it began with."""
    defaults = training_defaults(origin.format)
    optimizer = options.optimizer
    is_for_bound = options.objective == "certificate"
    is_posterior = bool(bnn.sites) and defaults.paces_posteriors and not is_for_bound
    # Around trained weights the means barely move, and long steps would only add KL.
    must_travel = not bnn.centred_on("pretrained")
    is_long = is_posterior and must_travel
    epochs = options.epochs or defaults.epochs
    epochs = epochs or default_epochs(bnn, steps_in_epoch, is_long, origin.format)
    warmup = origin.warmup if options.warmup is None else options.warmup
    # At full weight from the start, the KL switches units off before they have learned.
    is_untrained = options.starts_afresh or not bnn.provenance.is_trained
    if warmup is None and is_long and is_untrained and not is_overridden(bnn):
        warmup = epochs / 2
    read = (z for name, z in bnn.latents.items() if name not in bnn.nuisance_latents)
    samples_scales = defaults.measures_steps and any(latent.is_positive for latent in read)
    rate = None
    if must_travel and is_for_bound and optimizer in ("auto", "whitened-adam"):
        rate = min(0.3, 5 / math.sqrt(epochs * steps_in_epoch))
        if samples_scales:
            rate = min(rate, _ELBO_RATE)  # Longer steps of a logarithm's spread soon overflow.
    elif must_travel and is_posterior and optimizer == "auto":
        are_products = samples_scales and not bnn.sites.keys() <= bnn.latents.keys()
        rate = _RATE_OF_PRODUCTS if are_products else _ELBO_RATE
        has_filters = any(len(shape) > 2 for shape in bnn.sites.values())
        if stage and has_filters and defaults.measures_steps:
            # A light KL hardly pulls the means back, so the noise of long steps piles up.
            rate = min(rate, max(_LEAST_RATE_OF_FILTERS, 1.5 / math.sqrt(stage.run_steps)))
    # The spreads' gradient costs a third of a large step on a CPU, and changes slowly.
    is_large = sum(shape.numel() for shape in bnn.sites.values()) >= _WORTH_RESTING
    is_automatic = defaults.measures_steps and optimizer == "auto" and options.lr is None
    rests = is_long and is_automatic and is_large and bnn.device.type == "cpu"
    return Pace(epochs, warmup or 0, rate, _SPREAD_INTERVAL if rests else 1)
