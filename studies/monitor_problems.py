"""Streams of labelled rows with a known error, for a certificate whose bound is about 10%."""

import math
from functools import cache

import numpy as np
import torch
from scipy import stats

import pyro_pacbnn as pb
from studies.claim_problems import held_out
from studies.coverage_problems import DELTA, Trial

BATCH = 50
_BATCHES = 100


@cache
def certificate() -> pb.Certificate:
    """The model always predicts class 1, and was wrong on 84 of 1,000 rows."""
    return held_out((torch.ones(1000, 1), (torch.arange(1000) >= 84).long()), bounds=1)


def watched(is_wrong: np.ndarray) -> pb.Monitor:
    """A monitor that has been asked after each batch of the stream."""
    monitor = pb.Monitor(certificate(), DELTA)
    for number, batch in enumerate(torch.from_numpy(~is_wrong).long().split(BATCH)):
        monitor.update(torch.ones(len(batch), 1), batch, batch=str(number))
    return monitor


def at_the_bound(seed: int) -> Trial:
    """The true error equals its bound, so that each alarm is false, and as likely as it can be.

    The fault repeats an exact one-sided test at the same level after each batch.
    """
    bound = certificate().bound
    is_wrong = np.random.default_rng(seed).random(_BATCHES * BATCH) < bound
    monitor = watched(is_wrong)
    rows = np.arange(BATCH, len(is_wrong) + 1, BATCH)
    p_values = stats.binom.sf(is_wrong.cumsum()[rows - 1] - 1, rows, bound)
    return {
        "sound": (math.log(monitor.threshold), float(monitor.history["error"].max())),
        "faulty": (-math.log(DELTA), -math.log(p_values.min())),
    }
