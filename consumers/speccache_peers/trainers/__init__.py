"""Adapters that run other projects' trainers on a cache. Each imports its trainer when called."""

from speccache_peers.trainers.automodel import train_automodel_dspark, train_automodel_eagle3
from speccache_peers.trainers.deepspec import deepspec_trainer
from speccache_peers.trainers.modelopt import modelopt_data_module, train_modelopt
from speccache_peers.trainers.nemo_rl import nemo_rl_loaders
from speccache_peers.trainers.specforge import train_specforge
from speccache_peers.trainers.speculators import train_speculators

__all__ = [
    "deepspec_trainer",
    "modelopt_data_module",
    "nemo_rl_loaders",
    "train_automodel_dspark",
    "train_automodel_eagle3",
    "train_modelopt",
    "train_specforge",
    "train_speculators",
]
