"""The batch that each peer's trainer takes."""

from speccache.plugin import Layout
from speccache_peers.layouts import automodel, deepspec, modelopt, nemo_rl, specforge, speculators

LAYOUTS: dict[str, type[Layout]] = {
    "automodel-dspark": automodel.AutomodelDSparkLayout,
    "automodel-eagle3": automodel.AutomodelEagle3Layout,
    "deepspec": deepspec.DeepSpecLayout,
    "modelopt": modelopt.ModelOptLayout,
    "modelopt-sparse": modelopt.ModelOptSparseLayout,
    "nemo-rl": nemo_rl.NemoRLLayout,
    "specforge-dflash": specforge.SpecForgeDFlashLayout,
    "specforge-dspark": specforge.SpecForgeDSparkLayout,
    "specforge-eagle3": specforge.SpecForgeEagle3Layout,
    "speculators": speculators.SpeculatorsLayout,
    "speculators-eagle3": speculators.SpeculatorsEagle3Layout,
}
