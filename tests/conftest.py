import importlib
import signal
from pathlib import Path

import pytest
from instrumentation import override_table_budgets

PUBLIC_SUBMODULES = ("ctc", "emissions", "plot", "profile", "significance", "tagging", "topology", "torch")
OPTIONAL_DEPENDENCIES = {"kbest.plot": "matplotlib", "kbest.torch": "torch"}

# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real data sets, which is not part of the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return directory


@pytest.fixture(params=["full", "checkpointed"])
def any_table(request):
    """Run a test twice: with the default memory budgets, and with budgets that force checkpointing."""
    if request.param == "full":
        yield
    else:
        with override_table_budgets(256, 512):
            yield


@pytest.fixture(params=["kbest", *(f"kbest.{name}" for name in PUBLIC_SUBMODULES)])
def public_module(request):
    if request.param in OPTIONAL_DEPENDENCIES:
        pytest.importorskip(OPTIONAL_DEPENDENCIES[request.param])
    return importlib.import_module(request.param)
