"""This engine's settings, and the flags that mean nothing to it."""

from typing import Literal

from pydantic import PositiveInt

from speccache import CaptureSettings, UsageError
from speccache_forward import parse_options
from speccache_server import ServerOptions


class SGLangOptions(ServerOptions):
    transport: Literal["auto", "files", "json"] = "auto"
    store_head: bool = True

    #: The server's own --model-path, where that differs from --model.
    server_model: str | None = None
    aux_method: Literal["DFLASH", "EAGLE3", "DSPARK"] | None = None
    kv_cache_dtype: str | None = None
    allow_untested_version: bool = False

    # These two only shape the server's command.
    tp_size: PositiveInt = 1
    cpu: bool = False


def read_options(settings: CaptureSettings) -> SGLangOptions:
    for name in ("fsdp", "ep", "stream_layers"):
        if getattr(settings, name) != CaptureSettings.model_fields[name].default:
            raise UsageError(
                f"--{name.replace('_', '-')} means nothing to --engine sglang: the server's own "
                "flags, such as --tp-size, lay the model out. Leave it out."
            )
    if settings.sampling_seed is not None and "sampling_seed" in settings.model_fields_set:
        raise UsageError(
            "--sampling-seed means nothing to --engine sglang: a server batches as it likes, so "
            "its answers cannot be repeated. Leave it out, or use --engine transformers."
        )
    stores_topk = "topk_logprobs" in settings.fields
    if settings.device is not None and not stores_topk:
        raise UsageError(
            "With --engine sglang, --device only says where --fields topk is scored. Leave it out."
        )
    if "last_hidden_prenorm" in settings.fields:
        raise UsageError(
            "SGLang does not give the state before the final norm. Leave prenorm out of --fields, "
            "or use --engine transformers."
        )
    if not settings.url and not settings.dry_run:
        raise UsageError(
            "--engine sglang needs --url, such as http://127.0.0.1:30000. "
            "With --dry-run, this command prints how to start the server."
        )
    options = parse_options(SGLangOptions, settings)
    if stores_topk and not options.store_head:
        raise UsageError("--fields topk needs the head. Leave out store_head=false.")
    return options
