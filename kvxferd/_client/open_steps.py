"""The link from `kvxferd.gate` to the steps that are open in this process."""


def attention_started(gate: object | None) -> None:
    """Called by `record_attention_compute_start()`, with the current gate if there is one."""
