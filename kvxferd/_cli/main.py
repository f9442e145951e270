"""Parses the command line. Each command imports what it needs only when it runs."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from kvxferd._cli.errors import CommandError
from kvxferd._core import limits
from kvxferd._core.address import DEFAULT_SOCKET, Address

if TYPE_CHECKING:
    from kvxferd._daemon.config.source import ConfigSource

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command in ("serve", "route"):  # each outlives an early reload or a closed terminal
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    else:  # the others stop their children and remove their files
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        _run(options)
    except CommandError as error:
        print(f"kvxferd {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python's last flush would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _run(options: argparse.Namespace) -> None:
    match options.command:
        case "serve":
            from kvxferd._daemon.config.file import ConfigError
            from kvxferd._daemon.runtime.errors import StartError
            from kvxferd._daemon.server import serve

            try:
                serve(_config_source(options))
            except (ConfigError, StartError) as error:
                raise CommandError(error) from None
        case "route":
            from kvxferd._cli.route import run_route
            from kvxferd._router.app import RouterOptions

            bounds = options.max_body_mib << 20, options.timeout_seconds, options.drain_seconds
            run_route(
                RouterOptions(
                    options.prefill, options.decode, options.listen, *bounds, options.engine
                )
            )
        case "demo":
            from kvxferd._cli.demo.run import run_demo

            run_demo(options.model, options.prompt, options.max_new_tokens)
        case "bench":
            from kvxferd._cli.bench.run import run_bench

            run_bench(options.mib, options.repeats, as_json=options.json)
        case "status":
            from kvxferd._cli.operator.status import run_status

            run_status(_socket(options), as_json=options.json, watch=options.watch)
        case "cancel":
            from kvxferd._cli.operator.cancel import run_cancel

            only = options.requests, options.model, options.older_than_seconds, options.unclaimed
            if options.all == any(only):
                options.refuse(
                    "give ids, --model, --older-than-seconds or --unclaimed; or else --all alone"
                )
            run_cancel(_socket(options), *only)
        case "doctor":
            from kvxferd._cli.doctor.run import run_doctor

            run_doctor(_config_source(options), options.peer, options.device)
        case "trace":
            from kvxferd._cli.trace.run import run_trace

            run_trace(_socket(options), options.seconds, options.out)
        case "flush":
            from kvxferd._cli.operator.flush import run_flush

            run_flush(_socket(options), options.model)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvxferd",
        description="Moves an LLM's KV cache from prefill to decode nodes, layer by layer.",
    )
    parser.add_argument("--version", action="version", version=f"kvxferd {version('kvxferd')}")
    commands = parser.add_subparsers(dest="command", required=True)

    _add_config(commands.add_parser("serve", help="run the daemon"))

    route = commands.add_parser("route", help="serve OpenAI's API from prefill and decode servers")
    route.add_argument(
        "--engine", choices=("vllm", "sglang"), default="vllm", help="(default: %(default)s)"
    )
    for role in ("prefill", "decode"):
        route.add_argument(
            f"--{role}",
            type=_url,
            nargs="+",
            action="extend",
            required=True,
            metavar="URL",
            help=f"the {role} servers",
        )
    route.add_argument(
        "--listen", type=_address, default="127.0.0.1:8000", help="(default: %(default)s)"
    )
    _add_integer(route, "--max-body-mib", 64, (1, 4096))
    silent = "how long a server may be silent in a request"
    _add_integer(route, "--timeout-seconds", 3600, (1, 10**6), silent)
    draining = "how long open requests may go on after SIGTERM"
    _add_integer(route, "--drain-seconds", 25, (0, 10**6), draining)

    demo = commands.add_parser(
        "demo", help="prefill a real model in one process, decode in another"
    )
    demo.add_argument("--prompt", help="what to ask (default: a question about a short text)")
    demo.add_argument("--model", default=DEMO_MODEL, help="a name or folder (default: %(default)s)")
    _add_integer(demo, "--max-new-tokens", 48, (1, 4096))

    bench = commands.add_parser("bench", help="measure this installation; needs no model or torch")
    bench.add_argument("--json", action="store_true", help="print the figures as JSON")
    _add_integer(bench, "--mib", 512, (8, 1 << 16), "MiB per transfer").metavar = "MIB"
    _add_integer(bench, "--repeats", 5, (1, 1000))

    status = commands.add_parser(
        "status", help="show ranks, peers, what each transfer waits for, and recent failures"
    )
    _add_daemon(status)
    status.add_argument("--json", action="store_true", help="print one line of JSON")
    status.add_argument("--watch", action="store_true", help="again every second, until Ctrl-C")

    cancel = commands.add_parser("cancel", help="end open transfers, and free their blocks")
    cancel.description = "Ends the transfers that meet every condition given, on both sides."
    _add_daemon(cancel)
    cancel.add_argument("requests", nargs="*", metavar="ID", help="as `kvxferd status` shows it")
    cancel.add_argument("--model", help="only this model's")
    cancel.add_argument(
        "--older-than-seconds",
        type=partial(_duration, most=limits.TIMEOUT_SECONDS_MAX),
        default=0.0,
        metavar="N",
        help="only those that have been open for so long",
    )
    cancel.add_argument(
        "--unclaimed", action="store_true", help="only sends that no receiver has asked for"
    )
    cancel.add_argument("--all", action="store_true", help="every transfer, saves and loads too")
    cancel.set_defaults(refuse=cancel.error)

    doctor = commands.add_parser("doctor", help="check this node, and say how to fix each finding")
    _add_config(doctor)
    doctor.add_argument(
        "--peer",
        type=partial(_address, parse=Address.parse_dialable),
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="also time a transfer from this daemon, and compare engines; may be repeated",
    )
    doctor.add_argument(
        "--device",
        choices=("cpu", "cuda", "npu"),
        help="also run a verified round trip through it; needs torch",
    )

    trace = commands.add_parser("trace", help="record a running daemon, for Perfetto and as SVG")
    _add_daemon(trace)
    trace.add_argument("--seconds", type=_duration, default=5.0, help="(default: 5)")
    trace.add_argument(
        "--out", default="kvxferd-trace", help="writes OUT.json and OUT.svg (default: %(default)s)"
    )

    flush = commands.add_parser("flush", help="drop a model's blocks from the prefix pool")
    _add_daemon(flush)
    flush.add_argument("--model", required=True, help="as `kvxferd status` shows it")
    return parser


def _add_config(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML (default: $KVXFERD_CONFIG, or none)"
    )
    command.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="overrides the file and KVXFERD_* variables, as in --set pool.host_bytes=8GiB",
    )


def _add_daemon(command: argparse.ArgumentParser) -> None:
    where = command.add_mutually_exclusive_group()
    where.add_argument("--socket", help=f"(default: the config's, or {DEFAULT_SOCKET})")
    where.add_argument("--config", type=Path, metavar="FILE", help="the daemon's, for its socket")


def _add_integer(
    command: argparse.ArgumentParser, flag: str, default: int, span: tuple[int, int], what: str = ""
) -> argparse.Action:
    low, high = span

    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"give an integer from {low} to {high}, not {text!r}")
        return int(text)

    help = f"{what} (default: {default})".lstrip()
    return command.add_argument(flag, type=parse, default=default, metavar="N", help=help)


def _address(text: str, parse: Callable[[str], Address] = Address.parse) -> Address:
    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _url(text: str) -> str:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        plain = not (url.query or url.fragment or url.username) and url.port != 0
        if url.scheme in ("http", "https") and url.hostname and plain:
            return text.rstrip("/").removesuffix("/v1")
    raise argparse.ArgumentTypeError(f"give a URL such as http://10.0.0.1:8100, not {text!r}")


def _duration(text: str, most: float = limits.TRACE_SECONDS_MAX) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= most:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number above 0 and up to {most:.0f}, not {text!r}")


def _socket(options: argparse.Namespace) -> str:
    from kvxferd._daemon.config.file import ConfigError

    try:
        given: str | None = options.socket
        return _config_source(options).load(whole=False).socket if given is None else given
    except ConfigError as error:
        raise CommandError(error) from None


def _config_source(options: argparse.Namespace) -> "ConfigSource":
    from kvxferd._daemon.config.source import ConfigSource

    return ConfigSource(options.config, os.environ, getattr(options, "set", ()))
