"""Refuse the tools of Pyro that cannot run a BNN, before they fail on something obscure."""

import inspect

from pyro.ops import jit

from pyro_pacbnn._private_names import vectorised_plates


def refuse_unsupported_tools() -> None:
    """Call it where Pyro enters the model or the guide."""
    _refuse_vectorised_draws()
    _refuse_pyros_jit()


def _refuse_vectorised_draws() -> None:
    if plates := vectorised_plates():
        raise ValueError(
            f"a BNN cannot run inside the plate {plates[0]!r}, because torch's layers take one "
            "weight tensor at a time. Pass vectorize_particles=False to the ELBO, or "
            "parallel=False to Predictive"
        )


def _refuse_pyros_jit() -> None:
    """Pyro's compiler announces itself to no handler, so this looks among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is vars(jit):
            raise ValueError(
                "Pyro's JIT, as in JitTrace_ELBO, reads all parameters from the global store, and "
                "a BNN keeps its own so that two models never share them. Use Trace_ELBO, or fit"
            )
        frame = frame.f_back
