"""A part of the sweep, and the manual's table of the whole."""

import pytest

from tests.families.overrides import NOT_BUILT
from tests.families.sweep import PAGE, documented, sweep_family
from tests.families.tiny import families

# Each once gave wrong states or failed in some mode, for a reason of its own.
QUICK = ["falcon_h1", "gemma4", "hy_v4", "inkling_mm_model", "kimi_linear"]
SLOW = ["bert", "diffllama", "emu3", "ergo", "llama4", "mamba", "qwen3_5_moe", "qwen4_exp_text"]


@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(family, marks=pytest.mark.slow) for family in SLOW)]
)
def test_every_mode_gives_the_familys_own_states(tmp_path, family):
    cells = sweep_family(family, tmp_path)
    assert all(c.startswith("equal") or c == "refused: no routed experts" for c in cells), cells
    assert cells == documented()[family]


@pytest.mark.parametrize(
    ("family", "mode", "cell"),
    [
        ("kosmos-2", 0, "refused: needs more than tokens"),
        ("xlstm", 0, "equal, with `--dtype float32`"),
        ("zamba", 3, "refused: layers share weights"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(tmp_path, family, mode, cell):
    assert sweep_family(family, tmp_path)[mode] == cell


def test_the_manual_has_every_family_and_none_is_wrong():
    cells = documented()
    assert sorted(cells) == families()
    assert all(c.startswith(("equal", "refused")) or not c for row in cells.values() for c in row)
    assert all(f"`{family}`" in PAGE.read_text() for family in NOT_BUILT)
