import gc
import importlib.metadata
import logging
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

os.environ["TPU_SKIP_MDS_QUERY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # tiny models take longer to compile than to run
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).resolve().parents[1] / ".pytest_cache/compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# XLA's older emitters compile twice as fast. A later jaxlib may lack the flag, and an unknown flag is fatal.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
gc.set_threshold(50_000)  # Tracing makes so many objects that collecting them would take much of the time.

logging.getLogger("pcsd_jax").addHandler(logging.NullHandler())  # The library then leaves its messages to caplog.

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def expected_dir():
    """Other programs' recorded results, which are not ours to ship."""
    if not (SHARED / "expected").is_dir():
        pytest.skip("the recorded results are not at ../shared/expected")
    return SHARED / "expected"


@pytest.fixture(scope="session")
def real_data():
    """A folder that holds alfworld/, alfworld_old_grammar/ and webshop/."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the benchmark data is not at ../shared/data")
    folder = Path(os.environ.get("PCSD_TEST_DATA", Path(tempfile.gettempdir()) / "pcsd-test-data"))
    with FileLock(f"{folder}.lock"):  # several test processes can ask at once
        subprocess.run([SHARED / "data" / "unpack", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def smollm2():
    """The folder of SmolLM2-135M-Instruct. The revision is fixed, so that a change on the hub changes no test."""
    from pcsd_jax.model.folder import find_folder

    return find_folder("HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac")


@pytest.fixture(scope="session")
def official_engine():
    """Skips a test on machines that have no TextWorld. On x86_64 it must be there."""
    if platform.machine() != "x86_64":
        pytest.importorskip("textworld")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tiny import write_model

    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def warnings(caplog, monkeypatch):
    """`caplog`, which gets the package's messages even after a command has set up the console."""
    monkeypatch.setattr(logging.getLogger("pcsd_jax"), "propagate", True)
    return caplog


@pytest.fixture(autouse=True)
def fresh_user_modules():
    """Forgets the modules that a test's files imported, as a new process would."""
    from pcsd_jax import user_code

    yield
    for name, (file, _) in user_code._siblings.items():
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            del sys.modules[name]
            sys.path[:] = [folder for folder in sys.path if folder != str(file.parent)]
    user_code._siblings.clear()
