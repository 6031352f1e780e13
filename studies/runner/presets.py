"""How much of each study to run, with which training, and with which things of the user's."""

import re
import shlex
from dataclasses import dataclass, replace
from typing import TypeVar

from pyro_pacbnn.errors import UsageError
from studies.runner.own import Own, OwnData, OwnGuide, OwnNet, OwnPrior

T = TypeVar("T")

PRESETS = {
    "smoke": "a check of the code on tiny stand-ins for the data, whose numbers mean nothing",
    "quick": "a few minutes on some of the real data, enough to show that a prior is broken",
    "cpu": "the real data, cut down to fit one processor core",
    "paper": "the full settings, for a GPU",
}
ARMS = ("converged", "paper-sgd")


@dataclass(frozen=True)
class Preset:
    """What a study is asked for.

    Attributes:
        priors: All of the user's priors, for a study that sets priors side by side itself.
        prior: The one that takes the place of the study's usual prior. The runner plans the study
            without one, and then with each of `priors`.
    """

    name: str
    seed: int = 0
    arm: str = ARMS[0]
    priors: tuple[OwnPrior, ...] = ()
    prior: OwnPrior | None = None
    data: OwnData | None = None
    net: OwnNet | None = None
    guide: OwnGuide | None = None

    def __post_init__(self) -> None:
        if self.name not in PRESETS:
            raise ValueError(f"unknown preset {self.name!r}: choose one of {', '.join(PRESETS)}")

    @property
    def is_converged(self) -> bool:
        return self.arm == "converged"

    @property
    def own(self) -> list[Own]:
        return [*self.priors, *filter(None, (self.data, self.net, self.guide))]

    @property
    def folder(self) -> str:
        """Each choice has a folder of its own, so that none overwrites the results of another."""
        parts = [self.name]
        if not self.is_converged:
            parts.append(self.arm)
        if self.seed:
            parts.append(f"seed{self.seed}")
        if self.own:
            parts += ["own", *(own.label.replace(".py:", "-") for own in self.own)]
        return re.sub(r"[^\w.]+", "-", "-".join(parts))

    @property
    def options(self) -> str:
        words = ["--preset", self.name, "--seed", str(self.seed)]
        if not self.is_converged:
            words += ["--arm", self.arm]
        return shlex.join([*words, *(word for own in self.own for word in own.arguments)])

    def without_each_option(self) -> dict[str, "Preset"]:
        """For each option that only some studies take, and that was given, the preset without."""
        others = {
            "--prior": replace(self, priors=(), prior=None),
            "--data": replace(self, data=None),
            "--net": replace(self, net=None),
            "--guide": replace(self, guide=None),
            "--preset quick": replace(self, name="cpu") if self.name == "quick" else self,
        }
        return {option: other for option, other in others.items() if other != self}

    def pick(self, *, smoke: T, cpu: T, paper: T, **optional: T) -> T:
        """The value for this preset. A study that has a `quick` one gives that too."""
        values = {"smoke": smoke, "cpu": cpu, "paper": paper, **optional}
        if self.name not in values:
            raise UsageError(f"--preset {self.name} does not apply")
        return values[self.name]
