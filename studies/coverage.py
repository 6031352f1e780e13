"""How often each kind of certificate fails, on synthetic problems whose true risk is known.

Each trial draws a new training set, fits a posterior to it and certifies that. A kind is rejected
if it fails more often than the 99.9% quantile of a binomial at its delta. PAC-Bayes bounds have
slack that hides small faults, so the Monte Carlo step is also measured alone. The exact bounds of
claims have none, and should fail at close to delta. Planted faults show that these measurements can
reject.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy import stats

from studies import (
    claim_faults,
    claim_problems,
    foreign_problems,
    monitor_problems,
    score_problems,
    time_problems,
)
from studies import coverage_faults as faults
from studies import coverage_problems as problems
from studies.coverage_problems import DELTA, DELTA_MC, SAMPLE_SIZE
from studies.runner import Cell, Plot, Preset, Result, Table, cell, new_figure

CERTIFICATES = ("classification", "priors", "learned priors", "own code", "regression")
CLAIMS = {
    "claims on classes": claim_problems.of_classes,
    "claims on scores": score_problems.of_scores,
    "claims within groups": score_problems.of_groups,
    "another prevalence": score_problems.of_another_prevalence,
    "claims on intervals": claim_problems.of_intervals,
    "claims on prices": claim_problems.of_prices,
    "claims by subject": claim_problems.of_subjects,
    "claims of posteriors": claim_problems.of_posteriors,
    "claims of foreign models": foreign_problems.of_foreign_models,
    "claims in time order": time_problems.of_a_series,
}
FAULTS = {
    "leaked prior": faults.leaked_prior,
    "dropped KL": faults.dropped_kl,
    "examples counted as draws": faults.examples_counted_as_draws,
    "reused noise": faults.reused_noise,
    "learned prior, unpaid": faults.unpaid_learned_prior,
    "declining by the guide's mean": claim_faults.reading_the_guides_mean,
    "best of five ensembles, unpaid": claim_faults.best_of_five_ensembles,
    "declined counted as right": claim_faults.declined_counted_as_right,
    "plain quantile": claim_faults.plain_quantile,
    "count left by ties": claim_faults.count_left_by_ties,
    "20 thresholds, unpaid": claim_faults.unpaid_thresholds,
    "rows counted as subjects": claim_faults.rows_counted_as_subjects,
    "prior split by rows": claim_faults.prior_split_by_rows,
    "rate averaged within subjects": claim_faults.rate_averaged_within_subjects,
    "columns selected on all rows": foreign_problems.selection_on_all_rows,
    "series counted as independent": time_problems.series_counted_as_independent,
    "pairs counted as the AUC's n": score_problems.pairs_counted_as_examples,
    "gap between upper bounds": score_problems.gap_between_upper_bounds,
    "monitor's test repeated, unpaid": monitor_problems.at_the_bound,
}
# The smaller a fault, the more trials it takes to show.
_TRIALS = {
    "Monte Carlo step": 200,
    "claims of posteriors": 100,
    "claims on prices": 100,
    "best of five ensembles, unpaid": 300,
    "20 thresholds, unpaid": 200,
    "count left by ties": 4000,
    "claims in time order": 100,
    "series counted as independent": 200,
    "monitor's test repeated, unpaid": 200,
}
PROBLEMS: dict[str, tuple[Callable[[int], problems.Trial], float]] = {
    "classification": (problems.classification, DELTA),
    "priors": (problems.priors, DELTA),
    "learned priors": (problems.learned_priors, DELTA),
    "own code": (problems.own_code, DELTA),
    "regression": (problems.regression, DELTA),
    "Monte Carlo step": (problems.monte_carlo, DELTA_MC),
    **{name: (trial, DELTA) for name, trial in (CLAIMS | FAULTS).items()},
}


def coverage(*, problem: str, trials: int, seed: int) -> Result:
    """For each kind of bound in the problem, one row of the tables."""
    trial, delta = PROBLEMS[problem]
    outcomes = defaultdict(list)
    for index in range(trials):
        for kind, outcome in trial(100_000 * seed + 100 + index).items():
            outcomes[kind].append(outcome)
    return {kind: _summary(np.array(pairs), delta) for kind, pairs in outcomes.items()}


def _summary(outcomes: np.ndarray, delta: float) -> dict[str, Any]:
    bounds, truths = outcomes.T
    failures = int((~(bounds >= truths)).sum())  # A bound that is NaN fails too.
    allowed = int(stats.binom.ppf(0.999, len(bounds), delta))
    return {
        "delta": delta,
        "trials": len(bounds),
        "failures": failures,
        "allowed": allowed,
        "verdict": "holds" if failures <= allowed else "rejected",
        "mean bound": float(bounds.mean()),
        "mean truth": float(truths.mean()),
        "least margin": float((bounds - truths).min()),
    }


def cells(preset: Preset) -> dict[Any, Cell]:
    def trials(problem: str) -> int:
        cpu = _TRIALS.get(problem, 100 if problem in FAULTS else 250)
        return preset.pick(smoke=1, cpu=cpu, paper=5000)

    return {p: cell(coverage, problem=p, trials=trials(p), seed=preset.seed) for p in PROBLEMS}


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table | Plot]:
    def rows(*names: str) -> list[dict[str, Any]]:
        return [{"kind": k, **row} for name in names for k, row in results.get(name, {}).items()]

    certificates = rows(*CERTIFICATES)
    notes = [
        f"A linear network on {SAMPLE_SIZE} examples from a population of 200 points; 20 passes. "
        "The loss is 0-1 unless named.",
        "The truth is the risk of the certified predictor, by quadrature, or from 4,096 draws "
        "where the weights are not Gaussian. The margin is the bound minus the truth.",
    ]
    yield Table("certificates", "Certificates, end to end", certificates, notes)
    note = (
        "Bound and truth are rates of failure, such as 1 - recall. Each certificate has delta for "
        "each of its bounds. One that pays for a grid or an update has slack. A refusal of rows in "
        "time order counts as a bound of 1."
    )
    yield Table("claims", "Claims about one fixed model", rows(*CLAIMS), [note])
    note = "One fixed model and sample, 8 passes. The truth is the exact Gibbs empirical risk."
    yield Table("monte-carlo", "The Monte Carlo step alone", rows("Monte Carlo step"), [note])
    planted = [{"fault": fault, **row} for fault in FAULTS for row in rows(fault)]
    note = (
        "Each faulty row should be rejected, and each sound one should hold. For the monitor, a "
        "failure is a false alarm: the bound is its threshold, and the truth the highest evidence, "
        "both as logarithms."
    )
    yield Table("faults", "Planted faults", planted, [note])

    figure, (ax,) = new_figure(panel=(6.4, 5.2))
    kinds = [row["kind"] for row in certificates]
    for column, marker in (("mean truth", "o"), ("mean bound", "<")):
        ax.plot([row[column] for row in certificates], kinds, marker, label=column)
    ax.set(xscale="log", xlabel="risk")
    ax.invert_yaxis()
    ax.legend()
    yield Plot("margins", "Each bound against the true risk", figure)
