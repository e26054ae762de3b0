"""What a capture requires of a server, whichever engine runs in it."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Generic, TypeVar
from urllib.parse import urlsplit

from speccache import CaptureSettings, PreflightError, SpeccacheError, UsageError
from speccache.plugin import hidden_fields
from speccache_forward import StoredTarget, base_recipe, parse_options
from speccache_server.connection import ServerApi, ServerConnection
from speccache_server.pool import ServerOptions
from speccache_topk import Scorer

Options = TypeVar("Options", bound=ServerOptions)


class ServerRequirements(ABC, Generic[Options]):
    """An engine's subclass refuses what it cannot give, and writes its server's command."""

    api: ClassVar[ServerApi]

    def __init__(self, settings: CaptureSettings, options_class: type[Options]) -> None:
        self.settings = settings = settings.with_sampling_defaults()
        self.urls = self.api.parse_urls(settings.url)
        _refuse_unusable_flags(settings, self.api)
        self.options = options = parse_options(options_class, settings)
        if "topk_logprobs" in settings.fields and not options.store_head:
            raise UsageError("--fields topk needs the head. Leave out store_head=false.")
        self.target = target = StoredTarget(settings)
        self.scorer = Scorer.from_settings(settings)
        if not self.gives_last_layer():
            settings = _without_last_layer(settings, target)
        self.recipe = base_recipe(settings, target, self.scorer, store_head=options.store_head)
        self.fields = {field.name: field for field in self.recipe.fields}
        aux = self.fields.get("aux_hidden")
        #: In the cache's order, without the slot `final`.
        self.layers = tuple(n for n in aux.layers or () if n != "final") if aux else ()
        self.routes = self.fields.get("routed_experts")
        self.max_length = settings.max_length or target.info.context_length

    @abstractmethod
    def gives_last_layer(self) -> bool:
        """Whether the engine returns the output of this target's last layer."""

    @abstractmethod
    def command(self) -> str:
        """Return a shell command for the engine's own environment."""

    @property
    def model_path(self) -> str:
        checkpoint = self.target.checkpoint
        is_folder = checkpoint.revision is None
        own = str(Path(checkpoint.location).absolute()) if is_folder else checkpoint.location
        return self.options.server_model or own

    @property
    def spool_path(self) -> str:
        return str(Path(self.options.spool).expanduser().absolute())

    def common_flags(self) -> list[str]:
        """Return the flags that the engines spell alike."""
        target = self.target
        flags = ["--dtype", target.dtype_name]
        if target.checkpoint.revision and not self.options.server_model:
            flags += ["--revision", target.checkpoint.revision]
        if target.trust_remote_code:
            flags += ["--trust-remote-code"]
        address = urlsplit(self.urls[0] if self.urls else "")
        flags += ["--host", address.hostname or "127.0.0.1"]
        return flags + (["--port", str(address.port)] if address.port else [])

    def dtype_mismatch(self, served: str) -> str:
        wanted = self.target.dtype_name
        return (
            f"It computes in {served}, and the capture is in {wanted}. Start it with "
            f"--dtype {wanted}."
        )


def shell_command(variables: Mapping[str, str], lines: Sequence[Sequence[str]]) -> str:
    assignments = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
    return assignments + " \\\n  ".join(shlex.join(line) for line in lines if line)


def mismatch_error(connection: ServerConnection, *problems: str) -> PreflightError:
    listed = "".join(f"\n- {problem}" for problem in problems)
    return PreflightError(f"The server at {connection.url} does not fit this capture.{listed}")


def model_mismatch(
    target: StoredTarget, path: str, *, alias: str | None, model_type: str | None = None
) -> str | None:
    """Compare by content where the server's folder can be read here, and else by name."""
    ours = target.checkpoint
    problem = f"It serves {path}, which is not --model {ours.name}."
    if model_type not in (None, target.info.model_type, ours.config.get("model_type")):
        return problem
    if not (Path(path).is_absolute() and Path(path, "config.json").is_file()):
        return None if Path(path) in (Path(ours.location), Path(alias or ours.name)) else problem
    if Path(path).resolve() == Path(ours.location).resolve():
        return None
    try:
        theirs = StoredTarget(CaptureSettings(model=path, data=("unused",), out="unused"))
        return None if theirs.content() == target.content() else problem
    except SpeccacheError:
        return problem


def _refuse_unusable_flags(settings: CaptureSettings, api: ServerApi) -> None:
    engine = f"--engine {api.name.lower()}"
    for name in ("fsdp", "ep", "stream_layers"):
        if getattr(settings, name) != CaptureSettings.model_fields[name].default:
            raise UsageError(
                f"--{name.replace('_', '-')} means nothing to {engine}: the server's own flags "
                "lay the model out. Leave it out."
            )
    if settings.sampling_seed is not None and "sampling_seed" in settings.model_fields_set:
        raise UsageError(
            f"--sampling-seed means nothing to {engine}: a server batches as it likes, so its "
            "answers cannot be repeated. Leave it out, or use --engine transformers."
        )
    if settings.device is not None and "topk_logprobs" not in settings.fields:
        raise UsageError(
            f"With {engine}, --device only says where --fields topk is scored. Leave it out."
        )
    if not settings.url and not settings.dry_run:
        raise UsageError(
            f"{engine} needs --url, such as {api.example_url}. With --dry-run, this command "
            "prints how to start the server."
        )


def _without_last_layer(settings: CaptureSettings, target: StoredTarget) -> CaptureSettings:
    """A shallow model's default layers include its last."""
    if settings.layers is not None or "aux_hidden" not in settings.fields:
        return settings
    (aux, *_) = hidden_fields(settings, target.info, target.dtype_name)
    layers = tuple(n for n in aux.layers or () if n != target.info.num_layers - 1)
    return settings.model_copy(update={"layers": layers or aux.layers})
