"""The batch that each peer's trainer takes."""

from speccache.plugin import Layout
from speccache_peers.layouts import automodel, deepspec, modelopt, nemo_rl, specforge, speculators

LAYOUTS: dict[str, type[Layout]] = {
    "automodel-dspark": automodel.DSpark,
    "automodel-eagle3": automodel.Eagle3,
    "deepspec": deepspec.DeepSpec,
    "modelopt": modelopt.HiddenStates,
    "modelopt-sparse": modelopt.SparsePolicy,
    "nemo-rl": nemo_rl.Routes,
    "specforge-dflash": specforge.DFlash,
    "specforge-dspark": specforge.DSpark,
    "specforge-eagle3": specforge.Eagle3,
    "speculators": speculators.Unshifted,
    "speculators-eagle3": speculators.Eagle3,
}
