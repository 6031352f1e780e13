# The public names. `__init__.py` reads this list, and imports each on first use.
from pyro_pacbnn import nets as nets
from pyro_pacbnn.certificates import claims as claims
from pyro_pacbnn.certificates import losses as losses
from pyro_pacbnn.certificates.certificate import Certificate as Certificate
from pyro_pacbnn.certificates.certify import certify as certify
from pyro_pacbnn.certificates.monitoring.monitor import Monitor as Monitor
from pyro_pacbnn.certificates.verify import verify as verify
from pyro_pacbnn.data.named import DataSet as DataSet
from pyro_pacbnn.data.named import load_dataset as load_dataset
from pyro_pacbnn.data.split import split_indices as split_indices
from pyro_pacbnn.errors import CertificateError as CertificateError
from pyro_pacbnn.errors import DataError as DataError
from pyro_pacbnn.errors import RelatedRowsError as RelatedRowsError
from pyro_pacbnn.errors import StorageError as StorageError
from pyro_pacbnn.errors import TimeOrderError as TimeOrderError
from pyro_pacbnn.errors import TrainingError as TrainingError
from pyro_pacbnn.errors import TrainingWarning as TrainingWarning
from pyro_pacbnn.model import likelihoods as likelihoods
from pyro_pacbnn.model import priors as priors
from pyro_pacbnn.model.bnn import BNN as BNN
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior as FittedPrior
from pyro_pacbnn.nets.norm_clip import NormClip as NormClip
from pyro_pacbnn.paper.estimates.estimate import Estimate as Estimate
from pyro_pacbnn.paper.estimates.gradient import gradient_bound as gradient_bound
from pyro_pacbnn.paper.estimates.logistic import logistic_bound as logistic_bound
from pyro_pacbnn.paper.logistic_certificate import LogisticCertificate as LogisticCertificate
from pyro_pacbnn.paper.logistic_certificate import certify_logistic as certify_logistic
from pyro_pacbnn.report import diagnostics as diagnostics
from pyro_pacbnn.report import plots as plots
from pyro_pacbnn.report.comparison.table import Comparison as Comparison
from pyro_pacbnn.report.comparison.table import compare as compare
from pyro_pacbnn.report.export import to_arviz as to_arviz
from pyro_pacbnn.runs.stored import load_run as load_run
from pyro_pacbnn.sampling.kl import KL as KL
from pyro_pacbnn.sampling.kl import kl as kl
from pyro_pacbnn.saving.loading import load_certificate as load_certificate
from pyro_pacbnn.saving.writing import save as save
from pyro_pacbnn.scikit.any_model import CertifiedClassifier as CertifiedClassifier
from pyro_pacbnn.scikit.any_model import CertifiedRegressor as CertifiedRegressor
from pyro_pacbnn.scikit.networks import BNNClassifier as BNNClassifier
from pyro_pacbnn.scikit.networks import BNNRegressor as BNNRegressor
from pyro_pacbnn.stats import inequalities as inequalities
from pyro_pacbnn.storage import load as load
from pyro_pacbnn.training import augment as augment
from pyro_pacbnn.training import baselines as baselines
from pyro_pacbnn.training.fitting import fit as fit
from pyro_pacbnn.training.last_layer import laplace as laplace
from pyro_pacbnn.training.prior_fitting import fit_prior as fit_prior
from pyro_pacbnn.uncertainty import metrics as metrics
from pyro_pacbnn.uncertainty.classification import (
    ClassificationPrediction as ClassificationPrediction,
)
from pyro_pacbnn.uncertainty.evaluation import evaluate as evaluate
from pyro_pacbnn.uncertainty.predicting import predict as predict
from pyro_pacbnn.uncertainty.regression import RegressionPrediction as RegressionPrediction
from pyro_pacbnn.workflow.planning import rows_needed as rows_needed

__version__: str
