# The public names. `__init__.py` reads this list, and imports each on first use.
from pyro_pacbnn import nets as nets
from pyro_pacbnn.bounds import inequalities as inequalities
from pyro_pacbnn.bounds import losses as losses
from pyro_pacbnn.bounds.certificates.certificate import Certificate as Certificate
from pyro_pacbnn.bounds.certificates.certification import certify as certify
from pyro_pacbnn.bounds.certificates.logistic import LogisticCertificate as LogisticCertificate
from pyro_pacbnn.bounds.certificates.logistic import certify_logistic as certify_logistic
from pyro_pacbnn.bounds.certificates.verification import verify as verify
from pyro_pacbnn.bounds.estimates.estimate import Estimate as Estimate
from pyro_pacbnn.bounds.estimates.gradient import gradient_bound as gradient_bound
from pyro_pacbnn.bounds.estimates.logistic import logistic_bound as logistic_bound
from pyro_pacbnn.bounds.kl import kl as kl
from pyro_pacbnn.data.named import load_dataset as load_dataset
from pyro_pacbnn.data.splits import split_indices as split_indices
from pyro_pacbnn.errors import CertificateError as CertificateError
from pyro_pacbnn.errors import DataError as DataError
from pyro_pacbnn.errors import StorageError as StorageError
from pyro_pacbnn.errors import TrainingError as TrainingError
from pyro_pacbnn.errors import TrainingWarning as TrainingWarning
from pyro_pacbnn.model import likelihoods as likelihoods
from pyro_pacbnn.model import priors as priors
from pyro_pacbnn.model.bnn import BNN as BNN
from pyro_pacbnn.nets.norm_clip import NormClip as NormClip
from pyro_pacbnn.report import diagnostics as diagnostics
from pyro_pacbnn.report import plots as plots
from pyro_pacbnn.report.export import to_arviz as to_arviz
from pyro_pacbnn.storage import load as load
from pyro_pacbnn.storage import save as save
from pyro_pacbnn.training import augment as augment
from pyro_pacbnn.training import baselines as baselines
from pyro_pacbnn.training.loop import fit as fit
from pyro_pacbnn.training.prior_fitting import fit_prior as fit_prior
from pyro_pacbnn.uncertainty import metrics as metrics
from pyro_pacbnn.uncertainty.evaluation import evaluate as evaluate
from pyro_pacbnn.uncertainty.predicting import predict as predict

__version__: str
