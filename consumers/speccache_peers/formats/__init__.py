"""Other tools' cache formats, which are read in place and exported. Each tool has its modules."""

from functools import partial

from speccache.plugin import Export, ForeignFormat
from speccache_peers.formats import (
    automodel,
    deepspec,
    distillkit,
    modelopt,
    modelopt_sparse,
    speculators,
)
from speccache_peers.formats.automodel import AutomodelCache
from speccache_peers.formats.automodel_export import AutomodelDSparkExport, AutomodelEagle3Export
from speccache_peers.formats.ckpt_files import CkptFilesCache, is_written_by
from speccache_peers.formats.deepspec import DeepSpecCache, DeepSpecExport
from speccache_peers.formats.distillkit import DistillKitCache
from speccache_peers.formats.distillkit_export import DistillKitExport
from speccache_peers.formats.modelopt import ModelOptCache, ModelOptExport
from speccache_peers.formats.modelopt_sparse import ModelOptSparseCache, ModelOptSparseExport
from speccache_peers.formats.specforge_export import SpecForgeExport
from speccache_peers.formats.speculators import SpeculatorsCache, SpeculatorsExport

FORMATS: tuple[ForeignFormat[Export], ...] = (
    ForeignFormat("automodel", AutomodelCache, AutomodelDSparkExport, automodel.recognizes),
    ForeignFormat("automodel-dspark", AutomodelCache, AutomodelDSparkExport),
    ForeignFormat("automodel-eagle3", AutomodelCache, AutomodelEagle3Export),
    ForeignFormat("deepspec", DeepSpecCache, DeepSpecExport, deepspec.recognizes),
    ForeignFormat(
        "specforge", CkptFilesCache, SpecForgeExport, partial(is_written_by, "specforge")
    ),
    ForeignFormat("specforge-eagle3", CkptFilesCache, SpecForgeExport),
    ForeignFormat("specforge-dflash", CkptFilesCache, SpecForgeExport),
    ForeignFormat("specforge-dspark", CkptFilesCache, SpecForgeExport),
    ForeignFormat("angelslim", CkptFilesCache, None, partial(is_written_by, "angelslim")),
    ForeignFormat("eagle1", CkptFilesCache, None, partial(is_written_by, "eagle1")),
    ForeignFormat("speculators", SpeculatorsCache, SpeculatorsExport, speculators.recognizes),
    ForeignFormat("modelopt", ModelOptCache, ModelOptExport, modelopt.recognizes),
    ForeignFormat("modelopt-vllm", ModelOptCache, ModelOptExport),
    ForeignFormat(
        "modelopt-sparse", ModelOptSparseCache, ModelOptSparseExport, modelopt_sparse.recognizes
    ),
    ForeignFormat("distillkit", DistillKitCache, DistillKitExport, distillkit.recognizes),
)
