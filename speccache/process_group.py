"""The process group of `torch.distributed`, without importing torch."""

import atexit
import sys
import time
from types import ModuleType

_EXIT_PAUSE_SECONDS = 0.2


def initialized_distributed() -> ModuleType | None:
    """Return `torch.distributed` if this process has a process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def wait_for_gloo_at_exit() -> None:
    """If there is a process group, let its threads have the GIL before Python shuts down.

    A gloo thread frees a collective's tensors after the call has returned. If Python is shutting
    down by then, the process aborts. `destroy_process_group` joins the threads only if nothing
    else refers to the group, but device meshes do, and so does `torch.distributed.nn` when
    transformers or an optimizer imports it. torch has no call that waits for these threads.
    """
    if initialized_distributed():
        atexit.unregister(_pause)
        atexit.register(_pause)


def _pause() -> None:
    time.sleep(_EXIT_PAUSE_SECONDS)
