"""Starts the demo's daemons and engines, and tells what happens between them."""

import contextlib
import importlib.util
import textwrap
from pathlib import Path
from typing import Any

from kvxferd._cli.child import Child
from kvxferd._cli.errors import CommandError
from kvxferd._cli.launch import ChildError, private_daemon
from kvxferd._cli.output import say

_NOTE = (
    "Read the note and answer the question.\n\n"
    "The lighthouse on Marrow Point was built in 1871 from grey granite. Its lamp burned whale oil "
    "at first, then paraffin, and has run on electricity since 1932. The tower is 34 metres tall, "
    "and its light can be seen from 19 nautical miles away. Three keepers lived there with their "
    "families until the light was automated in 1988. Today the keepers' cottages hold a small "
    "museum, which is open from April to October.\n\n"
)
_PROMPTS = [
    f"{_NOTE}Question: What is the lighthouse built from, and how tall is it?",
    f"{_NOTE}Question: When is the museum open?",
]
_SEQUEL = " Answer in one short sentence."  # makes a second prompt out of the user's
_POOL = {"host_bytes": "256MiB"}
_RANKS = "kvxferd._cli.demo.ranks"
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
_BAR_WIDTH = 48


def run_demo(model: str, prompt: str | None, new_tokens: int) -> None:
    if prompt is not None and not prompt.strip():
        raise CommandError("--prompt is empty")
    if model.startswith((".", "/", "~")) and not Path(model).is_dir():
        raise CommandError(f"--model: there is no folder {model!r}")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise CommandError(
            "the demo needs torch and transformers: in a clone, run `make demo`, or "
            "`pip install 'torch>=2.4' 'transformers>=5.19,<6'`"
        )
    try:
        _run(model, [prompt, prompt + _SEQUEL] if prompt else _PROMPTS, new_tokens)
    except ChildError as error:
        raise CommandError(f"with model {model!r}: {error}") from None


def _run(model: str, prompts: list[str], new_tokens: int) -> None:
    with contextlib.ExitStack() as stack:
        say("[1/6] Starting two daemons that talk over TCP")
        near = stack.enter_context(private_daemon(transport="tcp", pool=_POOL))
        far = stack.enter_context(private_daemon(transport="tcp"))
        say(f"[2/6] Loading {model} in two processes (the first run downloads it)")
        job = model, prompts, new_tokens
        with Child(f"{_RANKS}:Prefill", near.socket, *job) as prefill:
            decode = stack.enter_context(Child(f"{_RANKS}:Decode", far.socket, *job, env=_QUIET))
            prefill.result()
            decode.result()
            size = prefill.call("describe", 0)
            say(
                f"[3/6] Prefilling {size['tokens']} tokens: {size['bytes'] / 2**20:.1f} MiB of KV "
                f"goes from {near.address} in {size['layers']} layers\n"
            )
            decode.call("ask", 0, near.address)
            decode.start("watch")
            first = prefill.call("run", 0)
            say(_timeline(first, decode.result()))
            say("\n[4/6] Decoding in the other process\n")
            answers = [_answer(decode)]

        say("\n[5/6] Killing the prefill process, and giving a new one a second prompt")
        with Child(f"{_RANKS}:Prefill", near.socket, *job, env=_QUIET) as prefill:
            prefill.result()
            decode.call("ask", 1, near.address)
            second = prefill.call("run", 1)
            say(
                f"      {second['reused']} of its {prefill.call('describe', 1)['tokens']} tokens "
                f"came from the daemon's prefix pool. Prefill took "
                f"{(second['ended'] - second['began']) * 1e3:.0f} ms.\n"
            )
            answers.append(_answer(decode))

        say("\n[6/6] Running both prompts in a single process, without kvxferd")
        for index, tokens in enumerate(answers):
            if tokens != (alone := decode.call("answer_alone", index)):
                raise CommandError(f"the tokens differ: {tokens} here, {alone} in one process")
    say(f"      All {sum(map(len, answers))} tokens equal the single-process run's.")


def _answer(decode: Child) -> list[int]:
    answer = decode.call("answer")
    text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in answer["text"])
    say(textwrap.indent(text.strip(), "      "))
    return list(answer["tokens"])


def _timeline(computed: dict[str, Any], arrived: list[float]) -> str:
    began, written, ended = computed["began"], computed["written"], computed["ended"]
    span = max(ended, *arrived) - began

    def column(moment: float) -> int:
        return min(max(int((moment - began) / span * _BAR_WIDTH), 0), _BAR_WIDTH - 1)

    lines = [
        f"      layer  {'# computing   > in transit':<{_BAR_WIDTH + 1}}  written at  in transit"
    ]
    for layer, (start, done, there) in enumerate(
        zip([began, *written], written, arrived, strict=False)
    ):
        bar = " " * column(start) + "#" * max(column(done) - column(start), 1)
        bar += ">" * max(column(there) + 1 - len(bar), 1)
        lines.append(
            f"      {layer:>5}  {bar:<{_BAR_WIDTH + 1}} {(done - began) * 1e3:>8.1f} ms"
            f" {max(there - done, 0) * 1e3:>8.2f} ms"
        )
    lead = (ended - max(arrived)) * 1e3
    lines.append(
        f"\n      Prefill took {(ended - began) * 1e3:.0f} ms. Decode had every layer "
        f"{abs(lead):.1f} ms {'before' if lead >= 0 else 'after'} it ended."
    )
    return "\n".join(lines)
