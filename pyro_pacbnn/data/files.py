"""The user's own files: tables, arrays and folders of images, read into numbers.

Reading has two steps, so that a certificate stays valid. `read_labelled` settles only how the
file is written. `fit_encoder` then decides, from the prior's rows alone, what the cells mean.
Nothing here imports torch.
"""

from pyro_pacbnn.tables.encode.encoder import Encoded, Encoder, fit_encoder
from pyro_pacbnn.tables.read.options import OPTION_HELP, ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.writing import csv_text, write_csv
from pyro_pacbnn.tables.sources import read_labelled, read_unlabelled

__all__ = [
    "OPTION_HELP",
    "Encoded",
    "Encoder",
    "ReadOptions",
    "Source",
    "csv_text",
    "fit_encoder",
    "read_labelled",
    "read_unlabelled",
    "write_csv",
]
