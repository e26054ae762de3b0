"""A wheel and a git URL, each installed in a new environment outside the checkout."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.support.caches import REPOSITORY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_package_runs_the_job(tmp_path, kind):
    def run(program, *arguments, code=0):
        result = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return result

    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", ".", REPOSITORY)
        source = next(tmp_path.glob("speccache-*.whl")).as_uri()
    elif (REPOSITORY / ".git").exists():
        source = f"git+{REPOSITORY.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    run(sys.executable, "-m", "venv", "env")
    pip, python, speccache = (
        tmp_path / "env/bin" / name for name in ("pip", "python", "speccache")
    )
    pinned = ["--no-compile", "--constraint", REPOSITORY / "constraints.txt"]
    capture = ["capture", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--out", "cache"]
    capture += ["--data", REPOSITORY / "examples/conversations.jsonl", "--limit", "2", "--json"]

    run(pip, "install", *pinned, source)
    run(python, "-c", "import transformers", code=1)
    for codec in ("raw", "compact"):
        cache = REPOSITORY / f"spec/golden/v1-{codec}"
        run(speccache, "validate", cache)
        run(python, "-c", "import sys, speccache; speccache.Dataset(sys.argv[1])[0]", cache)

    _, remedy = json.loads(run(speccache, *capture, code=2).stdout)["error"].split(" Run: ")
    run(*shlex.split(remedy), *pinned)
    assert json.loads(run(speccache, *capture).stdout)["samples"] == 2
    run(speccache, "validate", "cache")
    assert (
        "supervised tokens" in run(python, REPOSITORY / "examples/read_batches.py", "cache").stdout
    )
