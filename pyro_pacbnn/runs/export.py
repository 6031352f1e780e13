"""The certified function of a run as an ONNX file, and the description of what it takes."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyro_pacbnn._files import write_bytes, write_json
from pyro_pacbnn._random import generator
from pyro_pacbnn._warn import warn_of_cautions
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.network import NetworkPredictor
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.input_description import describe_inputs
from pyro_pacbnn.runs.stored import StoredRun, open_run
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import first_line
from pyro_pacbnn.workflow.networks import FEATURES

FORMAT = 1
_OUTPUTS = {
    "prediction": "The certified prediction: an index into classes, or a number in its own unit.",
    "answered": "False where the model does not know.",
    "novelty": "Above 1 for an input unlike the training data.",
    "probabilities": "A column for each of classes.",
    "set": "A column for each of classes: true if the certified set holds it.",
    "std": "The standard deviation of the prediction, with the noise.",
    "low": "The lower end of the certified interval.",
    "high": "Its upper end.",
}


class _WhatOnnxruntimeHas(TorchFunctionMode):
    """It has these functions in single precision only."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.erf, torch.sinh, torch.asinh):
            return func(args[0].float()).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class _CertifiedFunction(nn.Module):
    """The run's function from encoded inputs on, with the very methods that `decide` calls."""

    def __init__(self, run: StoredRun, function: DeployedFunction) -> None:
        super().__init__()
        assert isinstance(function.predictor, NetworkPredictor)
        features = run.settings.features
        self.features = FEATURES[features](run.encoder.input_shape) if features else nn.Identity()
        self.ensemble = function.predictor.ensemble
        self.function = function
        self.has_rule = run.proven[None].rule is not None

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        with _WhatOnnxruntimeHas():
            return self.outputs(x)

    def outputs(self, x: Tensor) -> dict[str, Tensor]:
        x = self.features(x)
        scores = self.ensemble.scores(x, self.ensemble.predictions(x))
        found = self.function.outputs(scores)
        if self.function.rule.offsets:
            found["probabilities"] = scores.outputs.exp()
        else:
            found["std"] = scores.std
        # A single draw has no spread to decline by.
        names = _OUTPUTS if self.has_rule else ("prediction", "probabilities")
        return {name: found[name] for name in names if name in found}


def export_run(path: str | Path, *, net: str | None, prior: str | None) -> tuple[Path, Path]:
    """Write both files into the run folder, once onnxruntime has been seen to agree."""
    run = open_run(path, net=net, prior=prior)
    warn_of_cautions(run.notes)
    home = folder.RunFolder(path).path
    certificate = run.proven[None]
    if certificate.function is None:
        raise UsageError(
            "This certificate is about fresh weights for each prediction, and so about no fixed "
            f"function. Run again with {setting('predictor', 'ensemble')}."
        )
    if run.encoder.backbone is not None:
        raise UsageError(
            "The certified function of this run includes its backbone, which is not exported. "
            "Deploy the run folder, with `pacbnn predict` or load_run."
        )
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UsageError('Exporting needs more packages: pip install "pyro-pacbnn[onnx]".')
    function = _CertifiedFunction(run, certificate.function).eval()
    # Some rows are near the data and some far, so that both answers occur.
    x = torch.randn(64, *run.encoder.input_shape, generator=generator(0, "export"))
    x = (x.movedim(0, -1) * torch.logspace(-1, 1, 64)).movedim(-1, 0).contiguous()
    with torch.no_grad():
        expected = function.outputs(x)
    content = _as_onnx(function, x[:3], list(expected))
    _require_agreement(content, x, expected)
    description = {
        "format": FORMAT,
        "input": {"name": "x", "type": "float32", "shape": ["rows", *run.encoder.input_shape]},
        **describe_inputs(run.encoder),
        "classes": run.encoder.classes,
        "outputs": {name: _OUTPUTS[name] for name in expected},
        "statement": certificate.statement,
        "certificate": certificate.to_dict(),
    }
    write_bytes(home / folder.EXPORT, content)
    write_json(home / folder.EXPORT_DESCRIPTION, description)
    return home / folder.EXPORT, home / folder.EXPORT_DESCRIPTION


def _as_onnx(function: nn.Module, x: Tensor, names: list[str]) -> bytes:
    logging.disable(logging.WARNING)  # The exporter reports on its own workings.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                function,
                (x,),
                input_names=["x"],
                output_names=names,
                dynamic_shapes=({0: torch.export.Dim("rows")},),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        raise UsageError(f"This network cannot be written as ONNX: {cause}.") from error
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    return model.SerializeToString()


def _require_agreement(content: bytes, x: Tensor, expected: dict[str, Tensor]) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for (name, ours), theirs in zip(
        expected.items(), session.run(None, {"x": x.numpy()}), strict=True
    ):
        size = float(ours.double().nan_to_num().abs().mean())
        if not np.allclose(theirs, ours.numpy(), 1e-3, 1e-4 * size, equal_nan=True):
            raise UsageError(f"In ONNX this network gives another {name}, so nothing was written.")
