"""The GPU's benchmark, on a CPU with tiny shapes."""

import re
import subprocess
import sys

import pytest

from tests.support.caches import REPOSITORY


@pytest.mark.parametrize(
    ("codec", "lines"),
    [
        ("raw", ["capture, raw", "Loader, raw"]),
        pytest.param(
            "compact:draft",
            [
                "capture, compact:draft quantised on the gpu",
                "Loader, compact:draft",
                "capture, compact:draft quantised on the host",
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_part_gives_a_figure_and_a_failure_stops_no_other(tmp_path, codec, lines):
    command = [sys.executable, REPOSITORY / "benchmarks/gpu.py", "--tiny", "--folder", tmp_path]
    run = subprocess.run([*command, "--codecs", "unknown", codec], capture_output=True, text=True)
    baselines = ["bare forward", "packed forwards, not written", "bare copy to the device"]
    assert re.findall(r"^(.+?): \d", run.stdout, re.MULTILINE) == baselines + lines, run.stderr
    assert re.findall(r"^(.+?): FAILED", run.stdout, re.MULTILINE) == ["unknown"]
    assert run.returncode == 1 and not list(tmp_path.iterdir())
