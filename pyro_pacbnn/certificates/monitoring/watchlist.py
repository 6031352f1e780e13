"""Which of a certificate's bounds can be watched, and how new rows fare under each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims import Claim, Coverage, Precision, Recall
from pyro_pacbnn.certificates.claims.rates import ERROR, ClaimSpec, Group, Rate, Scope
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.certificates.claims.stored import asked_again
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.certificates.holdout.measuring import rule_of_a_quantity
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.certificates.monitoring.matching import places_among
from pyro_pacbnn.certificates.pac_bayes.gibbs import Gibbs
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.vocabulary import setting

NOT_AMONG = -1
_NO_RATE = "it is no rate"


@dataclass(frozen=True, eq=False)
class Watchlist:
    """The bounds of one certificate, by whether a monitor can watch them.

    Attributes:
        watched: Those that are a rate. The first is the certificate's own, if that is one.
        unwatched: For the name of each other, the reason.
        own: The user's own claims, which no certificate stores.
    """

    certificate: Certificate
    watched: tuple[ProvenClaim, ...]
    unwatched: dict[str, str]
    own: tuple[Claim, ...]

    @classmethod
    def of(cls, certificate: Certificate, claims: Sequence[ClaimSpec]) -> "Watchlist":
        """Only the hand-written ones of `claims` are read."""
        _require_a_function(certificate)
        own = tuple(claim for claim in claims if isinstance(claim, Claim))
        known = cls(certificate, (), {}, own)._rates(_scope(certificate, None))
        bounds = [_of_the_loss(certificate), *map(_with_its_group, certificate.claims)]
        watched = []
        unwatched = {}
        for claim in bounds:
            if not claim.is_a_count:
                unwatched[claim.name] = _NO_RATE
            elif claim.failure(claim.bound) >= 1:
                unwatched[claim.name] = "its bound promises nothing"
            elif claim.group is None and claim.name not in known:
                unwatched[claim.name] = "it is your own, so pass it again as claims"
            else:
                watched.append(claim)
        return cls(certificate, tuple(watched), unwatched, own)

    @property
    def groupings(self) -> dict[str, list[str]]:
        """By the title of each grouping that is watched, its groups that have a claim."""
        groups = [claim.group for claim in map(_with_its_group, self.certificate.claims)]
        titles = dict.fromkeys(claim.group.title for claim in self.watched if claim.group)
        return {t: sorted({g.value for g in groups if g and g.title == t}) for t in titles}

    def column_of(self, title: str) -> str | None:
        """The column of the inputs that a grouping is known to be."""
        groups = (claim.group for claim in self.watched if claim.group)
        return next(group.column for group in groups if group.title == title)

    def outcomes(
        self, rows: ScoredRows, groups: Mapping[str, np.ndarray], columns: pd.DataFrame | None
    ) -> np.ndarray:
        """For each row and watched bound, 1 if it fails, 0 if it does not, or `NOT_AMONG`."""
        decided = rows.under(_certified_rule(self.certificate))
        scope = _scope(self.certificate, columns)
        overall = self._rates(scope)
        of_groups = _groupable_rates(scope) if groups else {}
        listed = self.groupings
        places = {title: places_among(groups[title], listed[title]) for title in listed}
        outcomes = np.empty((len(rows.y), len(self.watched)), dtype=np.int8)
        for column, claim in enumerate(self.watched):
            group = claim.group
            rate = overall[claim.name] if group is None else of_groups[group.rate]
            among = np.asarray(rate.among(decided))
            if group is not None:
                among = among & (places[group.title] == listed[group.title].index(group.value))
            outcomes[:, column] = np.where(among, np.asarray(rate.failed(decided)), NOT_AMONG)
        return outcomes

    def _rates(self, scope: Scope) -> dict[str, Rate]:
        """By name, those that are not about a group."""
        stored = [asked_again(asked) for asked in self.certificate.asked if asked is not None]
        rates = {rate.name: rate for claim in (*self.own, *stored) for rate in claim.rates(scope)}
        return rates | {_name_of_the_loss(self.certificate): ERROR}


def _require_a_function(certificate: Certificate) -> None:
    if isinstance(certificate.proof, Gibbs):
        raise CertificateError(
            "this certificate is about fresh weights for each prediction, and a monitor watches "
            f"one fixed function. Certify with {setting('predictor', 'ensemble')}"
        )
    if certificate.function is None:
        raise CertificateError(
            "this certificate came without its function: open it with pb.load_certificate"
        )
    if certificate.distinct and not certificate.by_subject:
        raise CertificateError(
            "this certificate is about distinct rows, and a monitor cannot tell a copy from a new "
            "row with the same values: dropping those and counting them can both raise a false "
            f"alarm. Certify with {setting('group')}, and an id that the copies of a row share"
        )
    if certificate.several_targets:
        raise CertificateError("a monitor needs one label or one target for each example")


def _certified_rule(certificate: Certificate) -> Rule:
    """A run's drawn network declines by a tolerance of its own, which is not the certified one."""
    assert certificate.function is not None
    rule = certificate.function.rule
    if rule.offsets or certificate.rule is not None:
        return rule
    return rule_of_a_quantity(named(certificate.loss, certificate.loss_settings))


def _scope(certificate: Certificate, columns: pd.DataFrame | None) -> Scope:
    rule = _certified_rule(certificate)
    none = torch.zeros(1)
    split = Split.undivided(as_examples((none, none)), columns=columns)
    classes = certificate.classes or tuple(range(len(rule.offsets)))
    return Scope(classes, bool(rule.offsets or rule.tolerance), split)


def _groupable_rates(scope: Scope) -> dict[str, Rate]:
    """Which rows fail does not depend on a claim's target."""
    kinds = [Coverage(0.5), *([Recall(), Precision()] if scope.classes else [])]
    return {rate.name: rate for kind in kinds for rate in kind.rates(scope)} | {ERROR.name: ERROR}


def _name_of_the_loss(certificate: Certificate) -> str:
    name = ERROR.name if certificate.is_rate else certificate.loss
    return f"loss:{name}" if any(claim.name == name for claim in certificate.claims) else name


def _of_the_loss(certificate: Certificate) -> ProvenClaim:
    return ProvenClaim(
        name=_name_of_the_loss(certificate),
        measure="rate" if certificate.is_rate else "cost",
        bound=certificate.bound,
        count=0,
        n=0,
        target=None,
        words=ERROR.words,
    )


def _with_its_group(claim: ProvenClaim) -> ProvenClaim:
    """Up to format 5, only its sentence and its name said which group an error is about."""
    found = re.fullmatch(r"Where (.*?) is .*, it is wrong at most", claim.words[0], re.S)
    start = found and f"{ERROR.name}:{found[1]}="
    if claim.group is not None or not (found and start and claim.name.startswith(start)):
        return claim
    return replace(claim, group=Group(found[1], claim.name.removeprefix(start), ERROR.name))
