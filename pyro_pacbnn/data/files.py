"""The user's own files: tables, arrays and folders of images, read into numbers.

Reading has two steps, so that a certificate stays valid. `read_labelled` settles only how the
file is written. `fit_encoder` then decides, from the prior's rows alone, what the cells mean.
Nothing here imports torch.
"""

from pyro_pacbnn.data.encoding.encoder import Encoded, Encoder, fit_encoder
from pyro_pacbnn.data.formats.options import OPTION_HELP, ReadOptions
from pyro_pacbnn.data.formats.source import Source
from pyro_pacbnn.data.formats.writing import csv_text, write_csv
from pyro_pacbnn.data.reading import read_labelled, read_unlabelled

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
