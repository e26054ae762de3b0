import os
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tiny models gain nothing from threads, and test workers that spin for a core lose a lot.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Remember no file hashes in the user's home, but keep their downloaded models."""
    with pytest.MonkeyPatch.context() as patch:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(cache_home / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache-home")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        launchers = [name for name in os.environ if name.startswith(("SLURM_", "OMPI_COMM_"))]
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "FORCE_COLOR", *launchers):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def nothing_leaks():
    yield
    distributed = sys.modules.get("torch.distributed")
    assert not (distributed and distributed.is_initialized()), "a process group leaked"
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("speccache")]
