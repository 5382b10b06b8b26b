"""Reading what a grader wrote. Pure, and the bytes are untrusted."""

from __future__ import annotations

import json
import math

from kidglove.policy.spelling import excerpt

TEXT_FILE, JSON_FILE = "reward.txt", "reward.json"


def parse(text: bytes | None, document: bytes | None) -> dict[str, float]:
    """All the scores, of which one is "reward". Raises ValueError."""
    if text is None and document is None:
        raise ValueError(f"wrote neither {TEXT_FILE} nor {JSON_FILE}")
    scores = {} if document is None else _scores(document)
    if len(scores) == 1:
        scores["reward"] = next(iter(scores.values()))
    if text is not None:
        reward = _number(text.decode("utf-8-sig", errors="replace"), TEXT_FILE)
        # Graded code may have written the file that the grader does not use.
        if scores.setdefault("reward", reward) != reward:
            raise ValueError(f"left a {TEXT_FILE} and a {JSON_FILE} that disagree")
    if "reward" not in scores:
        raise ValueError(f'wrote no "reward" in {JSON_FILE}')
    return scores


def _scores(document: bytes) -> dict[str, float]:
    try:
        found = json.loads(document, parse_int=float)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or not all(isinstance(value, float) for value in found.values()):
        raise ValueError(f'wrote a {JSON_FILE} that is not an object of numbers, such as {{"reward": 1}}')
    return {name: _number(value, JSON_FILE) for name, value in found.items()}


def _number(value: str | float, file: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except ValueError:
        pass
    raise ValueError(f"wrote '{excerpt(str(value).strip())}' in {file}, which is not a finite number")
