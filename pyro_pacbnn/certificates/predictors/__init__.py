"""Whose risk a certificate bounds. Each predictor measures its evidence, and draws the bound."""

from pyro_pacbnn.certificates.predictors.average import Average
from pyro_pacbnn.certificates.predictors.base import Predictor
from pyro_pacbnn.certificates.predictors.draw import Draw
from pyro_pacbnn.certificates.predictors.ensemble import Ensemble
from pyro_pacbnn.certificates.predictors.gibbs import Gibbs
from pyro_pacbnn.certificates.predictors.vote import TandemVote, Vote

PREDICTORS: dict[str, Predictor] = {
    predictor.name: predictor
    for predictor in (Gibbs(), Draw(), Ensemble(), Vote(), TandemVote(), Average())
}
