"""`kvxferd demo`: a real model, prefilled in one process and decoded in another."""

import contextlib
import importlib.util
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from kvxferd._cli.child import Child
from kvxferd._cli.launch import ChildError, LocalDaemon
from kvxferd._cli.main import CommandError

_PROMPT = (
    "Read the note and answer the question.\n\n"
    "The lighthouse on Marrow Point was built in 1871 from grey granite. Its lamp burned whale oil "
    "at first, then paraffin, and has run on electricity since 1932. The tower is 34 metres tall, "
    "and its light can be seen from 19 nautical miles away. Three keepers lived there with their "
    "families until the light was automated in 1988. Today the keepers' cottages hold a small "
    "museum, which is open from April to October.\n\n"
    "Question: What is the lighthouse built from, and how tall is it?"
)
_BAR_WIDTH = 48


def run_demo(model: str, prompt: str | None, new_tokens: int) -> None:
    if prompt is not None and not prompt.strip():
        raise CommandError("--prompt is empty")
    if model.startswith((".", "/", "~")) and not Path(model).is_dir():
        raise CommandError(f"--model: there is no folder {model!r}")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise CommandError(
            "the demo needs torch and transformers: in a clone, run `make demo`, or "
            "`pip install '.[transformers]'`"
        )
    try:
        _run(model, prompt or _PROMPT, new_tokens)
    except ChildError as error:
        raise CommandError(f"with model {model!r}: {error}") from None


def _run(model: str, prompt: str, new_tokens: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvxferd-")))
        _say("[1/5] Starting two daemons that talk over TCP")
        near, far = (
            stack.enter_context(LocalDaemon(folder, name, transport="tcp"))
            for name in ("prefill", "decode")
        )
        _say(f"[2/5] Loading {model} in two processes (the first run downloads it)")
        ranks, quiet = "kvxferd._cli.demo_ranks", {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        prefill = stack.enter_context(
            Child(f"{ranks}:Prefill", near.socket, model, prompt, new_tokens)
        )
        decode = stack.enter_context(
            Child(f"{ranks}:Decode", far.socket, model, prompt, new_tokens, env=quiet)
        )
        prefill.result()
        decode.result()

        size = prefill.call("describe")
        _say(
            f"[3/5] Prefilling {size['tokens']} tokens: {size['bytes'] / 2**20:.1f} MiB of KV goes "
            f"from {near.address} in {size['layers']} layers\n"
        )
        decode.call("ask", near.address)
        decode.start("watch")
        computed = prefill.call("run")
        _say(_timeline(computed, decode.result()))

        _say("\n[4/5] Decoding in the other process\n")
        answer = decode.call("answer")
        text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in answer["text"])
        _say(textwrap.indent(text.strip(), "      "))

        _say("\n[5/5] Running the same prompt in a single process, without kvxferd")
        alone = decode.call("answer_alone")
    if answer["tokens"] != alone:
        raise CommandError(f"the tokens differ: {answer['tokens']} here, {alone} in one process")
    _say(f"      All {len(alone)} tokens equal the single-process run's.")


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


def _say(text: str) -> None:
    print(text, flush=True)
