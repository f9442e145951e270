"""`kvxferd route`."""

import asyncio
import resource
import signal

from kvxferd._cli.errors import CommandError
from kvxferd._daemon.config.keys import LogConfig
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.process_signals import handle_for_good
from kvxferd._router.app import RouterOptions, route


def run_route(options: RouterOptions) -> None:
    logs.never_block()
    logs.configure(LogConfig())
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a request takes three sockets
    try:
        asyncio.run(_route_until_signal(options))
    except OSError as error:
        raise CommandError(f"cannot listen on {options.listen}: {error.strerror}") from None


async def _route_until_signal(options: RouterOptions) -> None:
    stop = asyncio.Event()
    handle_for_good(dict.fromkeys((signal.SIGTERM, signal.SIGINT), stop.set))
    await route(options, stop)
