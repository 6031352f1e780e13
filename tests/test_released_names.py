"""Each path that a release's API reference has shown. Add to the list, and never remove."""

import pickle
from pathlib import Path
from pkgutil import resolve_name

import pytest

import pyro_pacbnn as pb


@pytest.mark.parametrize("path", Path(__file__).with_name("released_names.txt").read_text().split())
def test_it_still_imports(path):
    found, name = resolve_name(path), path.rpartition(".")[2]
    assert found is getattr(pb, name, found)


def test_old_paths_work_in_import_statements_and_pickles():
    import pyro_pacbnn.bounds.certification

    from pyro_pacbnn.bounds import gradient

    assert pyro_pacbnn.bounds.certification.certify is pb.certify
    assert gradient.gradient_bound is pb.gradient_bound
    assert pickle.loads(b"cpyro_pacbnn._scattering\nScattering\n.") is pb.nets.Scattering
