"""Other tools' cache formats, read in place and written. One module a tool."""

from functools import partial

from speccache.plugin import Export, ForeignFormat
from speccache_peers.formats import (
    automodel,
    automodel_export,
    ckpt_files,
    deepspec,
    distillkit,
    distillkit_export,
    modelopt,
    modelopt_sparse,
    specforge_export,
    speculators,
)

FORMATS: tuple[ForeignFormat[Export], ...] = (
    ForeignFormat("automodel", automodel.Cache, automodel_export.DSpark, automodel.recognizes),
    ForeignFormat("automodel-dspark", automodel.Cache, automodel_export.DSpark),
    ForeignFormat("automodel-eagle3", automodel.Cache, automodel_export.Eagle3),
    ForeignFormat("deepspec", deepspec.Cache, deepspec.Exporter, deepspec.recognizes),
    ForeignFormat(
        "specforge",
        ckpt_files.Cache,
        specforge_export.Exporter,
        partial(ckpt_files.is_written_by, "specforge"),
    ),
    ForeignFormat("specforge-eagle3", ckpt_files.Cache, specforge_export.Exporter),
    ForeignFormat("specforge-dflash", ckpt_files.Cache, specforge_export.Exporter),
    ForeignFormat("specforge-dspark", ckpt_files.Cache, specforge_export.Exporter),
    ForeignFormat(
        "angelslim", ckpt_files.Cache, None, partial(ckpt_files.is_written_by, "angelslim")
    ),
    ForeignFormat("eagle1", ckpt_files.Cache, None, partial(ckpt_files.is_written_by, "eagle1")),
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
