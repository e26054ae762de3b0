"""The `speccache benchmark` command."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from speccache.plugin import JsonFlag, Terminal, require_extra


def _flag(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **limits)


def benchmark(
    url: Annotated[list[str], _flag("URL", "A running server. Give two to compare.", "--url")],
    data: Annotated[
        list[str], _flag("PATH", "Conversations or a cache. Last answers are written anew.")
    ],
    model: Annotated[
        str | None, _flag("NAME", "For the tokenizer and template. Default: the server's.")
    ] = None,
    split: Annotated[str | None, _flag("NAME", "A data set's split, like test.")] = None,
    limit: Annotated[
        int, _flag("N", "Rows to take: the first, or with --seed a draw.", min=1)
    ] = 64,
    seed: Annotated[int | None, _flag("N", "Of that draw.", min=0)] = None,
    max_new_tokens: Annotated[int, _flag("N", "Of an answer.", min=1)] = 256,
    concurrency: Annotated[int, _flag("N", "Requests in flight.", min=1, max=4096)] = 1,
    temperature: Annotated[float, _flag("T", "0 is greedy.", min=0)] = 0,
    chat_template: Annotated[
        str | None, _flag("FILE", "A Jinja template, in place of the tokenizer's.")
    ] = None,
    template_options: Annotated[
        list[str] | None,
        _flag("KEY=VALUE", "Like enable_thinking=false. Repeatable.", "--template-option"),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code that comes with --model.")
    ] = False,
    timeout: Annotated[float, _flag("SECONDS", "For one answer.", min=0.001)] = 600,
    engine: Annotated[
        str | None, _flag("NAME", "sglang or vllm. Default: the server is asked.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a running SGLang or vLLM server's speed, and its draft's acceptance.

    Of two servers, the one without a draft is the baseline. They are measured one after the other.
    """
    terminal = Terminal(as_json=as_json)
    with terminal.running():
        # The extra `vllm` has the same packages.
        require_extra("sglang", "benchmark")
        from speccache_benchmark.engines import compare

        settings = {
            "url": url,
            "data": data,
            "model": model,
            "split": split,
            "limit": limit,
            "seed": seed,
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "chat_template": chat_template,
            "template_options": template_options or [],
            "trust_remote_code": trust_remote_code,
        }
        report = compare(
            engine, settings, concurrency=concurrency, timeout=timeout, reporter=terminal
        )
        terminal.result(report, _lines(report))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for server in report["servers"]:
        latency = server["latency_seconds"]
        yield f"{server['url']}: {server['draft'] or 'no draft'}"
        yield (
            f"  speed            {server['tokens_per_second']:,.1f} output tokens/s "
            f"({server['output_tokens']:,} in {server['requests']:,} answers, "
            f"{report['concurrency']} at a time)"
        )
        yield "  latency          " + ", ".join(f"{n} {s:.3g} s" for n, s in latency.items())
        if server["accept_length"] is not None:
            shares = "  ".join(f"{share:.1%}" for share in server["acceptance_by_position"])
            yield (
                f"  accepted length  {server['accept_length']:.3f} "
                f"({server['verify_steps']:,} verify steps)"
            )
            yield f"  by position      {shares}"
    if report["speedup"] is not None:
        yield f"{report['url']} is {report['speedup']:.2f}x as fast as {report['baseline']}."
    if report["equal_answers"] is not None:
        yield f"{report['equal_answers']:,} of {report['requests']:,} greedy answers are equal."


__all__: list[str] = []
