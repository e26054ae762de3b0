"""What a plug-in needs beside `speccache`: the interfaces that it fills in, and their helpers."""

from typing import TYPE_CHECKING

from speccache.capturing.config_file import load_config, parse_option_value
from speccache.capturing.hidden import hidden_fields
from speccache.capturing.producer import Producer
from speccache.capturing.settings import Settings
from speccache.errors import DamagedFileError, OutOfMemoryError, Problem, UnusableCacheError
from speccache.extras import require_extra
from speccache.fingerprints import file_sha256, files_sha256
from speccache.foreign.folder import ForeignFolder
from speccache.foreign.interface import ForeignCache, ForeignFormat
from speccache.format.description import CONVERSATION, Reject
from speccache.format.target import HeadInfo, Norm, TargetInfo, TokenizerInfo
from speccache.grouping import within_budget
from speccache.lazy import lazy_names
from speccache.process_group import wait_for_gloo_at_exit
from speccache.text import open_text, read_text
from speccache.threads import available_cores
from speccache.writing.prompts import Completion, PromptSource, SourceReport, Turn, TurnError
from speccache.writing.ranks import Rank
from speccache.writing.reject_limit import RejectLimit

# These need torch or typer, which are slow to import, so they load on first use.
if TYPE_CHECKING:
    from speccache.capturing.topk_policy import Policy, Rows
    from speccache.capturing.topk_scoring import Scorer
    from speccache.cli.terminal import JsonFlag, Terminal
    from speccache.converting.export import Export, ExportSource, Part
    from speccache.loading.layout import Layout
    from speccache.tensor_writer import TensorWriter
else:
    __getattr__, __dir__ = lazy_names(
        globals(),
        {
            "Export": "speccache.converting.export",
            "ExportSource": "speccache.converting.export",
            "JsonFlag": "speccache.cli.terminal",
            "Layout": "speccache.loading.layout",
            "Part": "speccache.converting.export",
            "Policy": "speccache.capturing.topk_policy",
            "Rows": "speccache.capturing.topk_policy",
            "Scorer": "speccache.capturing.topk_scoring",
            "TensorWriter": "speccache.tensor_writer",
            "Terminal": "speccache.cli.terminal",
        },
    )

__all__ = [
    "CONVERSATION",
    "Completion",
    "DamagedFileError",
    "Export",
    "ExportSource",
    "ForeignCache",
    "ForeignFolder",
    "ForeignFormat",
    "HeadInfo",
    "JsonFlag",
    "Layout",
    "Norm",
    "OutOfMemoryError",
    "Part",
    "Policy",
    "Problem",
    "Producer",
    "PromptSource",
    "Rank",
    "Reject",
    "RejectLimit",
    "Rows",
    "Scorer",
    "Settings",
    "SourceReport",
    "TargetInfo",
    "TensorWriter",
    "Terminal",
    "TokenizerInfo",
    "Turn",
    "TurnError",
    "UnusableCacheError",
    "available_cores",
    "file_sha256",
    "files_sha256",
    "hidden_fields",
    "load_config",
    "open_text",
    "parse_option_value",
    "read_text",
    "require_extra",
    "wait_for_gloo_at_exit",
    "within_budget",
]
