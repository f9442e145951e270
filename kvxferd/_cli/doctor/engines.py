"""Asks a peer for its engines and failures, and tells whether this node's engines pair with its."""

import asyncio
import contextlib
from collections.abc import Iterator

import msgspec

from kvxferd._cli.doctor import failures
from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure
from kvxferd._core.layout.rank_descriptor import RankDescriptor, difference
from kvxferd._core.protocol import overview
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import Message, ProtocolError, Refused, unpack_rank_desc
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.peers.auth.dialler import Dialler
from kvxferd._daemon.peers.auth.handshake import AuthenticationError
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.errors import StartError

_ANSWER_SECONDS = 5.0
_NOT_COMPARED = "so its engines were not compared"


def examine(config: Config, address: Address, ours: overview.Overview | None) -> Iterator[Finding]:
    try:
        answer = asyncio.run(asyncio.wait_for(_ask(config, address), _ANSWER_SECONDS))
    except (OSError, StartError, AuthenticationError, asyncio.TimeoutError) as error:
        answer = Refused(str(error) or f"no answer in {_ANSWER_SECONDS:g} s")
    if isinstance(answer, overview.Description):
        try:
            yield from _compare(address, answer, ours)
        except ProtocolError as error:
            yield warning(f"cannot read an engine's layout: {error}", "Upgrade this command.")
        yield from failures.examine(answer.failures, f" at {address}")
    elif isinstance(answer, Refused | Failure):
        text = f"{address} did not describe itself, {_NOT_COMPARED}: {answer.detail}"
        yield warning(text, "Give this node the peer's `auth`, or run `kvxferd doctor` there.")
    else:
        yield warning(f"{address} is an older daemon, {_NOT_COMPARED}", "Upgrade it.")


async def _ask(config: Config, address: Address) -> Message | Failure:
    sock = await Dialler(Credentials(config)).dial_first(address)
    answers: asyncio.Queue[Message | Failure] = asyncio.Queue()

    def take(answer: Message | Failure) -> None:
        answers.put_nowait(answer)
        channel.close()

    with contextlib.closing(Channel(sock, overview.TO_DOCTOR, take, take)) as channel:
        channel.send(
            messages.sealed(messages.Hello(messages.PEER_VERSIONS, True, describe=True), {})
        )
        return await answers.get()


def _compare(
    address: Address, theirs: overview.Description, ours: overview.Overview | None
) -> Iterator[Finding]:
    if ours is None or ours.details is None or ours.rank_descs is None:
        text = f"the engines of {address} were not compared with this node's"
        yield warning(text, "Start or upgrade this node's daemon, and its decode engine.")
        return
    senders, receivers = _unpacked(theirs.rank_descs), _unpacked(ours.rank_descs)
    if not receivers:
        yield fine(f"no engine here to compare with the {len(senders)} at {address}")
        return
    if not senders:
        fix = "Start its prefill engine, with that daemon's socket."
        yield warning(f"no engine is attached to {address}", fix)
        return
    itself = theirs.address == ours.details.address and senders == receivers
    pairs = [(r, [s for s in senders if not (itself and s == r)] or senders) for r in receivers]
    closest = [(min(found, key=lambda s: _distance(s, r)), r) for r, found in pairs]
    # A node may serve several models, and fetch each from other peers.
    some_pair = any(difference(*pair) is None for pair in closest)
    for sender, receiver in closest:
        here, there = _title(receiver), f"{_title(sender)} at {address}"
        if (problem := difference(sender, receiver)) is None:
            yield fine(f"{here} can receive from {there}")
        else:
            verdict = warning if some_pair and sender.model != receiver.model else failure
            fix = "Start both engines with the same value for that, or route between others."
            yield verdict(f"{here} cannot receive from {there}: {problem}", fix)


def _unpacked(packed: list[msgspec.Raw]) -> list[RankDescriptor]:
    return [unpack_rank_desc(bytes(raw)) for raw in packed[: overview.RANK_DESCS_MAX]]


def _distance(sender: RankDescriptor, receiver: RankDescriptor) -> tuple[bool, bool, bool, int]:
    """Least for the engine that this one was most likely meant to pair with."""
    names = {receiver.model, receiver.former_model} - {None}
    return (
        difference(sender, receiver) is not None,
        sender.model != receiver.model,
        names.isdisjoint((sender.model, sender.former_model)),
        len(set(sender.settings) ^ set(receiver.settings)),
    )


def _title(desc: RankDescriptor) -> str:
    return f"{desc.model!r} ({desc.name!r})"
