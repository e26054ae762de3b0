"""The GPU's benchmark, on a CPU with tiny shapes."""

import re
import subprocess
import sys

from tests.support.caches import REPOSITORY


def test_every_part_gives_a_figure_and_a_failure_stops_no_other(tmp_path):
    command = [sys.executable, REPOSITORY / "benchmarks/gpu.py", "--tiny", "--folder", tmp_path]
    run = subprocess.run(
        [*command, "--codecs", "unknown", "raw", "compact:draft"], capture_output=True, text=True
    )
    figures = re.findall(r"^(.+?): (FAILED|\d)", run.stdout, re.MULTILINE)
    assert [(name, start == "FAILED") for name, start in figures] == [
        ("bare forward", False),
        ("packed forwards, not written", False),
        ("bare copy to the device", False),
        ("unknown", True),
        ("capture, raw", False),
        ("Loader, raw", False),
        ("capture, compact:draft quantised on the gpu", False),
        ("Loader, compact:draft", False),
        ("capture, compact:draft quantised on the host", False),
    ], run.stderr
    assert run.returncode == 1 and not list(tmp_path.iterdir())
