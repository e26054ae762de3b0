"""Other tools' cache formats, read in place and written. One module a tool."""

from speccache.plugin import ForeignFormat
from speccache_peers.formats import (
    automodel,
    automodel_export,
    deepspec,
    distillkit,
    distillkit_export,
    modelopt,
    modelopt_sparse,
    specforge,
    speculators,
)

FORMATS = (
    ForeignFormat("automodel", automodel.Cache, automodel_export.DSpark, automodel.recognizes),
    ForeignFormat("automodel-dspark", automodel.Cache, automodel_export.DSpark),
    ForeignFormat("automodel-eagle3", automodel.Cache, automodel_export.Eagle3),
    ForeignFormat("deepspec", deepspec.Cache, deepspec.Exporter, deepspec.recognizes),
    ForeignFormat("specforge", specforge.Cache, specforge.Exporter, specforge.recognizes),
    ForeignFormat("specforge-eagle3", specforge.Cache, specforge.Exporter),
    ForeignFormat("specforge-dflash", specforge.Cache, specforge.Exporter),
    ForeignFormat("specforge-dspark", specforge.Cache, specforge.Exporter),
    ForeignFormat("speculators", speculators.Cache, speculators.Exporter, speculators.recognizes),
    ForeignFormat("modelopt", modelopt.Cache, modelopt.Exporter, modelopt.recognizes),
    ForeignFormat("modelopt-vllm", modelopt.Cache, modelopt.Exporter),
    ForeignFormat(
        "modelopt-sparse",
        modelopt_sparse.Cache,
        modelopt_sparse.Exporter,
        modelopt_sparse.recognizes,
    ),
    ForeignFormat(
        "distillkit", distillkit.Cache, distillkit_export.Exporter, distillkit.recognizes
    ),
)
