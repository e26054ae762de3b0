"""The commands train, evaluate and export. Torch is imported only once one of them runs."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from speccache.plugin import JsonFlag, Rank, Settings, Terminal, load_config, require_extra
from speccache_draft.settings import (
    EvaluateSettings,
    ExportSettings,
    TrainSettings,
    describe_default,
    flag,
)

Kind = TypeVar("Kind", bound=Settings)
Command = Callable[..., None]
ConfigFlag = Annotated[
    str | None, typer.Option(metavar="FILE", help="YAML with these settings. Flags win.")
]
_INTERRUPTED = "Interrupted. Run the same command again to resume from the last checkpoint."
_REPEATED = {(TrainSettings, "cache"), (EvaluateSettings, "data")}
_METAVARS = {
    **dict.fromkeys(("cache", "data"), "PATH"),
    **dict.fromkeys(("out", "draft"), "FOLDER"),
    **dict.fromkeys(("algorithm", "model", "draft_model", "revision", "split"), "NAME"),
    **dict.fromkeys(("device", "dtype"), "NAME"),
    **{"layers": "LIST", "cache_weights": "LIST", "mask_token": "TOKEN", "chat_template": "FILE"},
}


def _with_flags(kind: type[Settings]) -> Callable[[Command], Command]:
    """Give a command a flag for each setting. Values stay text, for `kind` to check."""

    def add(command: Command) -> Command:
        flags = []
        for name, field in kind.model_fields.items():
            is_switch = field.annotation in (bool, bool | None)
            value: Any = bool if is_switch else list[str] if (kind, name) in _REPEATED else str
            is_stated = not (is_switch or field.is_required() or field.default is None)
            default = field.default if is_stated else describe_default(name)
            text = f"{field.description}" + (f" Default: {default}." if default != "" else "")
            metavar = None if is_switch else _METAVARS.get(name, "N")
            option = typer.Option(flag(name), help=text, metavar=metavar)
            hint = Annotated[value | None, option]
            flags.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint
                )
            )
        *own, _ = inspect.signature(command).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*flags, *own])
        return command

    return add


def _settings(kind: type[Kind], config: str | None, flags: dict[str, Any]) -> Kind:
    given = {name: value for name, value in flags.items() if value is not None}
    return kind.parse((load_config(config, kind) if config else {}) | given)


@_with_flags(TrainSettings)
def train(*, config: ConfigFlag = None, as_json: JsonFlag = False, **flags: Any) -> None:
    """Train a draft from a cache, or resume. The target is never loaded."""
    terminal = Terminal(as_json=as_json)
    with terminal.running(_INTERRUPTED):
        terminal.quiet = not Rank.find().leads
        settings = _settings(TrainSettings, config, flags)
        if settings.algorithm == "external":
            require_extra("capture", "--algorithm external")
        if settings.tensorboard:
            require_extra("tensorboard", "--tensorboard")
        from speccache_draft import training

        report = training.train(settings, terminal)
        lines = [f"{settings.out}: {settings.algorithm} at step {report['step']:,}."]
        if report["steps_run"]:
            lines.append(
                f"{report['steps_run']:,} steps took {report['seconds']:,.1f} s, "
                f"{report['data_wait_share']:.1%} of it waiting for data."
            )
        if best := report["best"]:
            lines.append(
                f"{best['path']} has the best validation: accepted length "
                f"{best['accept_length']:.3f} at step {best['step']:,}."
            )
        terminal.result(report, lines)


@_with_flags(EvaluateSettings)
def evaluate(*, config: ConfigFlag = None, as_json: JsonFlag = False, **flags: Any) -> None:
    """Measure what is accepted, by decoding with the target or by replaying a cache."""
    terminal = Terminal(as_json=as_json)
    with terminal.running():
        settings = _settings(EvaluateSettings, config, flags)
        settings.check()
        if settings.cache:
            from speccache_draft.cache_evaluation import evaluate as measure
        else:
            require_extra("capture", "evaluate")
            from speccache_draft.evaluation import evaluate as measure

        report = measure(settings, terminal)
        lines = [
            f"Accepted length {report['accept_length']:.3f}, over {report['verify_steps']:,.0f} "
            f"steps on {report['prompts']:,} prompts.",
            "By position: " + " ".join(f"{s:.3f}" for s in report["acceptance_by_position"]),
        ]
        if policy := report.get("policy"):
            given = " ".join(f"{flag(k)} {v:g}" for k, v in policy.items() if v is not None)
            lines.append(f"Replayed from the cache, with {given}.")
        elif report["mismatches"]:
            lines.append(
                f"{report['mismatches']:,} tokens are not the target's own greedy choice, so the "
                "figures do not hold. In 16 bits an MoE's routing can do that: try --dtype fp32."
            )
        elif report["mismatches"] is not None:
            count = report["near_ties"]
            ties = f", except for {count:,} near-ties" if count else ""
            lines.append(f"The output is the target's own greedy output{ties}.")
        terminal.result(report, lines)
        if report["mismatches"]:
            raise typer.Exit(1)


def export(
    draft: Annotated[str, typer.Argument(metavar="DRAFT", help="A folder from `train`.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder.")],
    to: Annotated[str, typer.Option(metavar="ENGINE", help="vllm or sglang.")],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The target to name in the command. Default: the cache's."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a draft as a folder that vLLM or SGLang serves, with a model card."""
    terminal = Terminal(as_json=as_json)
    with terminal.running():
        settings = ExportSettings.parse({"draft": draft, "out": out, "to": to, "model": model})
        from speccache_draft import exporting

        report = exporting.export(settings, terminal)
        terminal.result(report, [f"Wrote {settings.out}. Serve it with:", report["command"]])
