"""Development tasks and studies.

Sessions run in the current environment (`pip install -e ".[dev]"`): one of their own would
mean several gigabytes of torch each.
"""

import runpy
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "types", "tests"]

STUDIES = runpy.run_path(str(Path(__file__).parent / "studies" / "__init__.py"))["STUDIES"]


def run_module(session: nox.Session, *arguments: str) -> None:
    session.run(sys.executable, "-m", *arguments)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the test suite."""
    run_module(session, "pytest", "-m", "", *session.posargs)  # The slow ones too.


@nox.session
def lint(session: nox.Session) -> None:
    """Check all code with ruff, and the direction of imports."""
    run_module(session, "ruff", "check", ".")
    run_module(session, "ruff", "format", "--check", ".")
    session.run(str(Path(sysconfig.get_path("scripts"), "lint-imports")), "--no-cache")


@nox.session
def types(session: nox.Session) -> None:
    """Check the package and the studies with mypy."""
    run_module(session, "mypy")


# ArviZ 1.x needs Python 3.12, so each line comes with its own Python.
OTHER_PYTHON, OTHER_ARVIZ = (
    ("3.12", "arviz>=1") if sys.version_info < (3, 12) else ("3.11", "arviz<1")
)


@nox.session(python=[OTHER_PYTHON], venv_backend="venv", reuse_venv=True)
def arviz(session: nox.Session) -> None:
    """Test ArviZ 0.23 and 1.x: one here, the other in an environment that is built once (5 GB)."""
    pytest = ["-m", "pytest", "tests/test_arviz.py", "tests/report", *session.posargs]
    session.run(sys.executable, *pytest, external=True)
    session.install("--editable", ".", "pytest", OTHER_ARVIZ)
    session.run("python", *pytest)


@nox.session(python="3.11", venv_backend="venv", reuse_venv=True)
def lowest(session: nox.Session) -> None:
    """Test the lowest versions that we declare, in an environment that is built once (5 GB)."""
    session.install(
        "--editable", ".", *floors("dependencies", "dask", "timm", "transformers", "test")
    )
    session.run("python", "-m", "pytest", "-n", "2", *session.posargs)


@nox.session(python="3.11", venv_backend="venv", reuse_venv=True)
def lowest_onnx(session: nox.Session) -> None:
    """Test the export at its own lowest versions, since it needs a later torch (5 GB)."""
    session.install("--editable", ".", "pytest", *floors("onnx"))
    session.run("python", "-m", "pytest", "tests/cli", "-k", "export or onnx", *session.posargs)


def floors(*groups: str) -> list[str]:
    """The lowest version of each requirement in these extras, or among the `dependencies`."""
    project = tomllib.loads((Path(__file__).parent / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"] | {"dependencies": project["dependencies"]}
    names = (name for group in groups for name in declared[group])
    return [name.replace(">=", "==") for name in names if ">=" in name]


@nox.session
def install(session: nox.Session) -> None:
    """Install a wheel, and then the last commit by its git URL, and use each from elsewhere."""
    checkout = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as scratch:
        run_module(session, "build", "--outdir", scratch, str(checkout))
        sources = {"wheel": next(Path(scratch).glob("*.whl")), "git": f"git+{checkout.as_uri()}"}
        for name, source in sources.items():
            install_and_run(session, str(source), Path(scratch, name))


def install_and_run(session: nox.Session, source: str, home: Path) -> None:
    venv.create(home)
    paths = sysconfig.get_paths("venv", vars={"base": str(home), "platbase": str(home)})
    packages, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    python, pacbnn = str(scripts / "python"), str(scripts / "pacbnn")
    pip_install = ("pip", "--python", python, "install", "--quiet")
    with session.chdir(home):
        run_module(session, *pip_install, "--no-deps", source)
        # Borrow the dependencies. They come later on the path than what was just installed.
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        run_module(session, *pip_install, "--no-index", "pyro-pacbnn")
        session.run(pacbnn, "run", "digits")
        session.run(pacbnn, "verify", "runs/digits")
        where = "import pyro_pacbnn; print(pyro_pacbnn.__path__[0])"
        used = Path(str(session.run(python, "-c", where, silent=True)).strip())
    if not used.samefile(packages / "pyro_pacbnn") or not (used / "py.typed").exists():
        session.error(f"{used} is not the installed package, or lacks py.typed")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/. Needs the `docs` extra."""
    session.env["NO_MKDOCS_2_WARNING"] = "1"  # The theme's notice of a version that we exclude.
    run_module(session, "mkdocs", "build", "--strict")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure speed and memory. Run it on an idle machine."""
    run_module(session, "studies.benchmarks", *session.posargs)


@nox.session
@nox.parametrize("name", STUDIES, ids=STUDIES)
def study(session: nox.Session, name: str) -> None:
    """Run one study. Options follow `--`: --preset, --seed, --scheduler."""
    run_module(session, "studies", name, *session.posargs)


@nox.session
def studies(session: nox.Session) -> None:
    """Run every study."""
    run_module(session, "studies", *session.posargs)


@nox.session
def records(session: nox.Session) -> None:
    """Run and verify the recipes, and rewrite their table. Rows follow `--`: mnist/data-free."""
    run_module(session, "studies.records", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the GPU tests, a short benchmark and one recipe. Needs CUDA and the `bench` extra."""
    run_module(session, "studies.gpu")


@nox.session
def gallery(session: nox.Session) -> None:
    """Draw the plots of the manual's gallery again. Needs SST-2, and a download."""
    run_module(session, "studies.gallery")
