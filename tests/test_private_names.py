"""The private names of torch and Pyro mean what we take them to, and one file has them all."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, autoguide
from pyro.nn import PyroModule, PyroParam, PyroSample
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import nn
from torch.distributions import transforms
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pyro_pacbnn import _private_names as private

PACKAGE = Path(private.__file__).parent
# Python's own, which only look private.
DOCUMENTED = {"_getframe", "_asdict", "_fields", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def names_used_in(node):
    """Attributes, imports, and strings that serve as the name of an attribute or a module."""
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        is_ours = paths[0].startswith("pyro_pacbnn")
        return [] if is_ours else [part for path in paths for part in path.split(".")]
    if isinstance(node, ast.Constant) and str(node.value).startswith(("torch.", "pyro.")):
        return node.value.split(".")
    keys = []
    if isinstance(node, ast.Subscript):
        keys = [node.slice]
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", ".get", ".pop")):
        keys = node.args
    return [str(key.value) for key in keys if isinstance(key, ast.Constant)]


def foreign_names(tree, ours):
    used = (name for node in ast.walk(tree) for name in names_used_in(node))
    return {name for name in used if is_private(name)} - ours - DOCUMENTED


def overridden_names(cls):
    """The private methods of torch's or Pyro's classes that this class defines again."""
    bases = [base for base in cls.__mro__ if base.__module__.split(".")[0] in ("torch", "pyro")]
    return {
        name
        for name, value in vars(cls).items()
        if is_private(name) and hasattr(value, "__get__")
        if name.startswith("_pyro_") or any(name in vars(base) for base in bases)
    }


@pytest.fixture(scope="module")
def sources():
    files = (path for path in PACKAGE.rglob("*.py") if path.name != "_private_names.py")
    return {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in files}


def test_no_other_file_uses_a_private_name(sources):
    ours = {name for tree in sources.values() for name in names_defined_in(tree)}
    found = {
        f"{path}: {name}" for path, tree in sources.items() for name in foreign_names(tree, ours)
    }
    assert not found, "put these behind a function in pyro_pacbnn/_private_names.py"


def test_no_other_file_overrides_a_private_method(sources):
    found = set()
    for path, tree in sources.items():
        classes = [node.name for node in tree.body if isinstance(node, ast.ClassDef) and node.bases]
        if not classes:
            continue
        dotted = ".".join(("pyro_pacbnn", *path.with_suffix("").parts)).removesuffix(".__init__")
        module = importlib.import_module(dotted)
        found |= {(path, name) for cls in classes for name in overridden_names(vars(module)[cls])}
    assert not found, "derive these from a class in pyro_pacbnn/_private_names.py"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("layer._parameters", "_parameters"),
        ("view._modules = {}", "_modules"),
        ("from pyro.poutine.runtime import _PYRO_STACK", "_PYRO_STACK"),
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("import torch._dynamo", "_dynamo"),
        ("'torch._dynamo' in sys.modules", "_dynamo"),
        ("getattr(net, '_orig_mod', net)", "_orig_mod"),
        ("site['infer'].get('_deterministic')", "_deterministic"),
        ("vars(module)['_pyro_context']", "_pyro_context"),
    ],
)
def test_the_search_finds_each_kind_of_use(code, name):
    tree = ast.parse(code)
    assert foreign_names(tree, set(names_defined_in(tree))) == {name}


def test_the_search_finds_an_override():
    assert overridden_names(private.FollowsMoves) == {"_apply"}
    assert overridden_names(private.Handler) == {"_pyro_sample", "_pyro_param"}
    assert overridden_names(private.FlatAutoGuide) == {"_setup_prototype", "_loc_scale"}
    if hasattr(private.KernelWatch.__base__, "_should_skip_dynamo"):  # torch 2.6 lacks it.
        assert overridden_names(private.KernelWatch) == {"_should_skip_dynamo"}


def test_kinds_of_layers():
    norms = [nn.BatchNorm1d(2), nn.BatchNorm3d(2), nn.LazyBatchNorm2d(), nn.SyncBatchNorm(2)]
    norms[2](torch.ones(2, 2, 1, 1))
    dropouts = [nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout()]
    losses = [nn.CrossEntropyLoss(), nn.MSELoss()]
    layers = [*norms, *dropouts, *losses, nn.InstanceNorm1d(2), nn.Linear(2, 2)]
    assert list(filter(private.is_batch_norm, layers)) == norms
    assert list(filter(private.is_dropout, layers)) == dropouts
    assert list(filter(private.is_torch_loss, layers)) == losses
    assert all(map(private.is_stock_function, [functional.relu, functional.gelu]))
    assert not private.is_stock_function(lambda x: x)


def test_slots_are_the_modules_own_tables():
    norm = nn.BatchNorm1d(2)
    net = nn.Sequential(norm, norm)
    assert private.child_slots(net) == {"0": norm, "1": norm}
    assert private.buffer_slots(norm)["running_var"] is norm.running_var
    assert not private.parameter_slots(net)
    other = nn.Parameter(torch.zeros(2))
    private.parameter_slots(norm)["weight"] = other
    assert norm.weight is other


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(2), nn.LSTM(2, 2)])
def test_no_other_attribute_holds_a_layers_tensors(layer):
    others = {k: v for k, v in vars(layer).items() if not k.startswith(private.TENSOR_REGISTRIES)}
    assert "tensor(" in repr(vars(layer))
    assert "tensor(" not in repr(others)


def test_a_shallow_copy_shares_layers_and_not_their_table():
    net = nn.Sequential(nn.ReLU(), nn.Tanh())
    twin = private.shallow_copy(net)
    twin[1] = nn.Sigmoid()
    assert twin[0] is net[0]
    assert type(net[1]) is nn.Tanh


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_on_layers_are_found(kind):
    layer = nn.ReLU()
    assert not private.has_hooks(layer)
    assert not private.has_global_hooks()
    getattr(layer, f"register_{kind}_hook")(print)
    assert private.has_hooks(layer)
    assert private.forward_hooks(layer) == ([print] if "forward" in kind else [])


def test_global_hooks_are_found():
    with nn.modules.module.register_module_forward_hook(print):
        assert private.has_global_hooks()


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_on_tensors_are_found(method):
    parameter = nn.Parameter(torch.ones(1))
    assert not private.has_gradient_hooks(parameter)
    getattr(parameter, method)(print)
    assert private.has_gradient_hooks(parameter)


def test_an_attention_layer_can_be_reset():
    attention = nn.MultiheadAttention(2, 1)
    nn.init.ones_(attention.in_proj_bias)
    private.reset_method(attention)()
    assert not attention.in_proj_bias.any()
    assert private.reset_method(nn.ReLU()) is None


def test_the_compiler_is_loaded_by_compiling_and_not_by_watching():
    script = """
import torch
from pyro_pacbnn import _private_names as private

class Passing(private.KernelWatch):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kernels.append(func)
        return func(*args, **(kwargs or {}))

kernels = []
layer = torch.nn.ReLU()
x = torch.ones(1)
with Passing():
    layer(x)
assert kernels == [torch.ops.aten.relu.default]
assert not private.is_compiler_loaded()
assert private.uncompiled(layer) is layer
assert private.uncompiled(torch.compile(layer, backend="eager")) is layer
assert private.is_compiler_loaded()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


def test_a_layer_follows_its_parents_move():
    class Following(private.FollowsMoves):
        def after_move(self):
            dtypes.append(self.weight.dtype)

    dtypes = []
    layer = Following()
    layer.weight = nn.Parameter(torch.ones(1))
    nn.Sequential(layer).double()
    assert dtypes == [torch.float64]


def test_versions_and_bases():
    tensor = torch.ones(2)
    before = private.version_of(tensor)
    tensor[:1].add_(1)
    assert private.version_of(tensor) > before
    assert private.base_of(tensor.expand(3, 2)) is tensor
    assert private.base_of(tensor) is None


def test_function_modes_can_be_passed_by():
    class Listing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    calls = []
    with Listing():
        with private.without_function_modes():
            torch.ones(1)
        torch.zeros(1)
    assert calls == [torch.zeros]


def test_a_transform_lists_nothing_that_points_back_at_it():
    shift = transforms.AffineTransform(torch.ones(1), 2.0)
    inverse = shift.inv
    listed = private.without_cached_inverse(shift)
    assert listed.keys() == vars(shift).keys()
    blanked = [listed[name] for name, value in vars(shift).items() if listed[name] is not value]
    assert blanked == [None]
    assert all(value is not inverse for value in listed.values())
    assert shift in private.without_cached_inverse(inverse).values()


def test_shared_covariances_are_not_expanded():
    root = torch.tensor([[1.0, 0.0], [0.5, 2.0]])
    full = dist.MultivariateNormal(torch.zeros(5, 2), scale_tril=root)
    assert torch.equal(private.unexpanded_cholesky(full), root)
    low = dist.LowRankMultivariateNormal(torch.zeros(5, 2), root[:, :1], root[1])
    factor, diagonal = private.unexpanded_low_rank(low)
    assert torch.equal(factor, root[:, :1])
    assert torch.equal(diagonal, root[1])


def test_a_handler_answers_samples_and_parameters():
    class Answering(private.Handler):
        def on_sample(self, site):
            site["value"] = torch.tensor(1.0)

        def on_param(self, site):
            site["value"] = torch.tensor(2.0)
            site["done"] = True

    with poutine.block() as outer, Answering() as inner:
        assert private.active_handlers() == [outer, inner]
        assert pyro.sample("z", dist.Normal(0.0, 1.0)) == 1
        assert pyro.param("unknown to the store") == 2


def test_deterministic_sites_and_the_returned_value():
    def model():
        pyro.sample("y", dist.Normal(0.0, 1.0), obs=torch.zeros(()))
        return pyro.deterministic("three", torch.tensor(3.0))

    sites = poutine.trace(model).get_trace().nodes
    assert private.is_deterministic(sites["three"])
    assert not private.is_deterministic(sites["y"])
    returned = Predictive(model, num_samples=2, return_sites=[private.RETURN_SITE])()
    assert returned[private.RETURN_SITE].tolist() == [3, 3]


def test_a_pyro_module_takes_our_priors_prefix_and_context():
    module = PyroModule()
    module.z = PyroSample(dist.Normal(0.0, 1.0))
    private.sample_slots(module)["z"] = dist.Delta(torch.tensor(5.0))
    context = private.PyroModuleContext()
    private.set_context(module, context)
    private.set_site_prefix(module, "layer")
    assert (context.active, context.used, context.cache) == (0, False, {})
    with poutine.trace() as tracer, context:
        assert module.z == 5
        assert (context.active, context.used, context.cache) == (1, True, {"layer.z": 5})
    assert list(tracer.trace.nodes) == ["layer.z"]


def test_the_parameter_behind_a_pyro_param():
    module = PyroModule()
    module.scale = PyroParam(torch.ones(1), dist.constraints.positive)
    assert module.get_parameter(private.unconstrained_name("scale")) == 0


def two_latents():
    pyro.sample("matrix", dist.Normal(7.0, 1.0).expand([2, 2]).to_event(2))
    pyro.sample("number", dist.Normal(8.0, 1.0))


@pytest.fixture
def own_store():
    with pyro.get_param_store().scope():
        yield


def test_an_autoguides_first_scale_and_its_gaussians(own_store):
    assert private.init_scale_of(autoguide.AutoNormal(two_latents)) == 0.1
    assert private.init_scale_of(two_latents) is None
    guide = autoguide.AutoNormal(two_latents, init_loc_fn=autoguide.init_to_mean)
    private.set_init_scale(guide, 0.25)
    guide()
    loc, scale = private.loc_and_scale(guide, "number")
    assert [loc.item(), scale.item()] == pytest.approx([8, 0.25])


def test_a_flat_autoguide(own_store):
    class Unit(private.FlatAutoGuide):
        def set_up(self, shapes, start):
            self.shapes = shapes
            self.start = start

        def get_posterior(self):
            return dist.Normal(self.start, 1.0).to_event(1)

    guide = Unit(two_latents, init_loc_fn=autoguide.init_to_mean)
    guide()
    assert guide.shapes == [(2, 2), ()]
    assert guide.start.tolist() == [7, 7, 7, 7, 8]
    assert guide.quantiles([0.8413])["number"].item() == pytest.approx(9, abs=1e-3)
    parts = private.by_latent(guide, torch.arange(5))
    assert {name: part.tolist() for name, part in parts.items()} == {
        "matrix": [[0, 1], [2, 3]],
        "number": 4,
    }


def test_the_rows_of_a_boosting_model():
    model = HistGradientBoostingRegressor(max_iter=2)
    assert private.rows_at_the_first_root(model) is None
    assert private.rows_at_the_first_root(model.fit(torch.rand(47, 2), torch.rand(47))) == 47
