"""Runs the checks in turn, and prints each finding as it comes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from kvxferd._cli.doctor import (
    certificates,
    daemon,
    engines,
    failures,
    host,
    paths,
    peer,
    queues,
    round_trip,
)
from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._cli.errors import CommandError
from kvxferd._cli.output import say
from kvxferd._core.address import Address
from kvxferd._daemon.config.file import ConfigError
from kvxferd._daemon.config.keys import Config, LogConfig
from kvxferd._daemon.config.source import ConfigSource
from kvxferd._daemon.runtime import logs

_Checks = Iterator[tuple[str, Iterable[Finding]]]


def run_doctor(source: ConfigSource, peers: Sequence[Address], device: str | None) -> None:
    logs.configure(LogConfig(level="error"))  # the daemon's own code would repeat our findings
    counts: Counter[str] = Counter()
    for subject, findings in _checks(source, peers, device):
        for verdict, text, fix in findings:
            counts[verdict] += 1
            say(f"{verdict:<6}{subject:<13}{_one_line(text)}")
            if fix:
                say(f"{'':<6}{'fix:':<13}{_one_line(fix)}")
    summary = f"{counts['FAIL']} failed, {counts['warn']} to look at, {counts['ok']} fine"
    if counts["FAIL"]:
        raise CommandError(summary)
    say(summary)


def _checks(source: ConfigSource, peers: Sequence[Address], device: str | None) -> _Checks:
    try:
        config = source.load()
    except ConfigError as error:
        yield "config", [failure(error, "Correct that, and run this again for the other checks.")]
        return
    yield "config", _config(source, config)
    findings, ours = daemon.examine(config)
    details = ours.details if ours else None
    yield "daemon", findings
    if details is not None:
        yield "transfers", failures.examine(details.failures)
    yield "queues", queues.examine(config, details)
    yield "memory", host.memory(config, running=details is not None)
    yield "descriptors", host.descriptors(details)
    yield "cpus", host.cpus(config, sum(bool(r.cache) for r in details.ranks) if details else 0)
    yield "devices", host.drivers()
    yield "credentials", certificates.examine(config)
    for address in peers:
        yield "peer", (findings := list(peer.examine(config, address)))
        if all(finding.verdict != "FAIL" for finding in findings):
            yield "peer", engines.examine(config, address, ours)
    if device is not None:
        yield "paths", paths.of_ranks(details)
        yield device, (findings := list(round_trip.examine(config, device)))
        if all(finding.verdict != "FAIL" for finding in findings):
            yield "paths", paths.of_devices(config, device)


def _config(source: ConfigSource, config: Config) -> Iterator[Finding]:
    yield fine(f"{source.path} is valid" if source.path else "no file, so the defaults apply")
    for name, meant in source.misspelt().items():
        yield warning(f"the variable {name} is ignored", f"Name it {meant}.")
    if config.allow_unauthenticated_peers and not config.listen.is_loopback:
        yield warning(
            f"anyone who reaches {config.listen} can fetch KV",
            "Set auth.secret_file on every node, then remove allow_unauthenticated_peers.",
        )
    if config.advertise and config.listen.is_loopback and not config.advertise.is_loopback:
        yield warning(
            f"peers are sent to {config.advertise}, but the daemon listens on {config.listen}",
            f"Unless a proxy forwards to it, set listen: 0.0.0.0:{config.listen.port}.",
        )


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
