"""Native plans, kept for the requests and the ranks that need the same again."""

import functools

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.planner import PlanTemplate


def part_plan(template: PlanTemplate, have: int, tokens: int, computed: int = 0) -> _native.Plan:
    make = _part if template.is_small else _part.__wrapped__
    return make(template, have, tokens, computed)


@functools.lru_cache(maxsize=limits.PLANS_KEPT)
def whole_plan(template: PlanTemplate, have: int, tokens: int) -> _native.Plan | None:
    """Of all that a rank holds. None if that is none of the tokens, as for some token shards."""
    plan = template.plan(have, tokens)
    return None if plan.is_empty else _native.Plan(*plan)


@functools.lru_cache(maxsize=limits.PLANS_KEPT)
def _part(template: PlanTemplate, have: int, tokens: int, computed: int) -> _native.Plan:
    return _native.Plan(*template.plan(have, tokens, computed))
