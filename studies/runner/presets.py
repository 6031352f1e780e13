"""How much of each study to run, with which training and under which prior."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pyro_pacbnn.workflow.user_code import code_checksum, import_object, without_folder

T = TypeVar("T")

PRESETS = {
    "smoke": "a check of the code on tiny stand-ins for the data, whose numbers mean nothing",
    "cpu": "the real data, cut down to fit one processor core",
    "paper": "the full settings, for a GPU",
}
ARMS = ("converged", "paper-sgd")


@dataclass(frozen=True)
class OwnPrior:
    """A user's `file.py:function`. The checksum makes an edited file another setting."""

    spec: str
    checksum: str

    @classmethod
    def read(cls, spec: str) -> "OwnPrior":
        import_object(spec, "--prior")
        file, _, name = spec.rpartition(":")
        return cls(f"{Path(file).expanduser().resolve()}:{name}", code_checksum(spec))

    @property
    def name(self) -> str:
        return without_folder(self.spec)

    def load(self) -> Any:
        if code_checksum(self.spec) != self.checksum:
            raise RuntimeError(f"{self.name} was edited during the run: start the study again")
        return import_object(self.spec, "--prior")


@dataclass(frozen=True)
class Preset:
    name: str
    seed: int = 0
    arm: str = ARMS[0]
    prior: OwnPrior | None = None

    def __post_init__(self) -> None:
        if self.name not in PRESETS:
            raise ValueError(f"unknown preset {self.name!r}: choose one of {', '.join(PRESETS)}")

    @property
    def is_converged(self) -> bool:
        return self.arm == "converged"

    @property
    def folder(self) -> str:
        """Each choice has a folder of its own, so that none overwrites the results of another."""
        parts = [self.name, *[self.arm] * (not self.is_converged)]
        parts += [f"seed{self.seed}"] * bool(self.seed)
        if self.prior:
            parts += ["prior", self.prior.name.replace(".py:", "-")]
        return "-".join(parts)

    @property
    def options(self) -> str:
        arm = "" if self.is_converged else f" --arm {self.arm}"
        prior = f" --prior {self.prior.name}" if self.prior else ""
        return f"--preset {self.name} --seed {self.seed}{arm}{prior}"

    def pick(self, *, smoke: T, cpu: T, paper: T) -> T:
        """The value for this preset."""
        return {"smoke": smoke, "cpu": cpu, "paper": paper}[self.name]
