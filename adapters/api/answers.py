"""Reads a provider's answer: did the call have its effect, and is it worth repeating?"""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import orjson
from pydantic import BeforeValidator, Field, model_validator

from outbox.adapters.api.bodies import lookup
from outbox.adapters.http.adapter import REFUSALS
from outbox.adapters.http.transport import Answer
from outbox.adapters.settings import Section

__all__ = ["AnswerRule", "Verdict", "judge"]

Verdict = Literal[
    "acknowledged", "retry", "rejected", "unknown", "in_doubt", "mismatch", "unavailable"
]


def _statuses(given: object) -> list[str]:
    statuses = [str(each).lower() for each in (given if isinstance(given, list) else [given])]
    if not all(re.fullmatch(r"[2-5](\d\d|xx)", status) for status in statuses):
        raise ValueError('write a status as 409 or "5xx", or give a list of them')
    return statuses


class AnswerRule(Section):
    """Matches an answer that meets all of the conditions given."""

    status: Annotated[list[str], BeforeValidator(_statuses)] = Field(default=[])
    headers: dict[str, str] = Field(default={})
    code: str | None = None
    """The value of any of the provider's `error_fields`."""
    outcome: Verdict

    @model_validator(mode="after")
    def _check_has_condition(self) -> Self:
        if not (self.status or self.headers or self.code):
            raise ValueError("this would match every answer: add status, headers or code")
        return self

    def matches(self, answer: Answer, codes: list[str]) -> bool:
        names = (str(answer.status), f"{answer.status // 100}xx")
        # A refusal of the caller yields only to a rule that names its very status.
        if answer.status in REFUSALS and names[0] not in self.status:
            return False
        return (
            (not self.status or any(name in self.status for name in names))
            and (self.code is None or self.code in codes)
            and all(answer.headers.get(k, "").lower() == v.lower() for k, v in self.headers.items())
        )


def judge(
    answer: Answer, rules: Sequence[AnswerRule], error_fields: Sequence[str], *, keyed: bool
) -> tuple[Verdict, str | None]:
    """Returns the verdict, and the provider's error code if it gave one."""
    try:
        document = orjson.loads(answer.body)
    except ValueError:
        document = None
    found = (lookup(document, field) for field in error_fields)
    codes = [
        str(code).lower() if isinstance(code, bool) else str(code)
        for code in found
        if isinstance(code, str | int)
    ]
    verdict = next((rule.outcome for rule in rules if rule.matches(answer, codes)), None)
    verdict = verdict or _by_status(answer, keyed=keyed, from_api=document is not None)
    return verdict, next(iter(codes), None)


def _by_status(answer: Answer, *, keyed: bool, from_api: bool) -> Verdict:
    status = answer.status
    if 200 <= status < 300:
        return "acknowledged"
    if status in REFUSALS:
        return "unavailable"
    # A gateway with nothing behind it says 404 too, and an outage must kill no event.
    if status in (301, 307, 308, 421, 425) or (status in (404, 405) and not from_api):
        return "retry"
    # 409 may mean that an earlier call is still running, and so may a body that was cut off.
    if status in (408, 499) or (keyed and (status == 409 or answer.interrupted)):
        return "unknown"
    # That leaves 302 and 303 unknown: some servers redirect after acting.
    return "rejected" if 400 <= status < 500 else "unknown"
