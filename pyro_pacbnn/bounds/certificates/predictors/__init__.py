"""Whose risk a certificate bounds. Each predictor measures its evidence, and draws the bound."""

from pyro_pacbnn.bounds.certificates.predictors.average import Average
from pyro_pacbnn.bounds.certificates.predictors.base import Predictor
from pyro_pacbnn.bounds.certificates.predictors.draw import Draw
from pyro_pacbnn.bounds.certificates.predictors.ensemble import Ensemble
from pyro_pacbnn.bounds.certificates.predictors.gibbs import Gibbs
from pyro_pacbnn.bounds.certificates.predictors.vote import TandemVote, Vote

PREDICTORS: dict[str, Predictor] = {
    predictor.name: predictor
    for predictor in (Gibbs(), Draw(), Ensemble(), Vote(), TandemVote(), Average())
}
