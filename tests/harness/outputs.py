"""A refund desk's gate, and seeded outputs for it: good ones, and ones spoilt in a known way."""

import json
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Refund(BaseModel):
    model_config = ConfigDict(extra="forbid")

    article: str
    quote: str
    answer: str = Field(min_length=1, max_length=300)
    urgency: Literal["low", "high"]
    confidence: float = Field(ge=0, le=1)
    lines: list[float] = Field(max_length=5)
    total: float


DOCS = [{"id": "refunds", "text": "We refund your card within 5 working days of your return."}]
POLICY = {
    "limits": {"output_bytes": 2000},
    "rules": {"modest": "output.total <= 500.0"},
    "checks": {
        "cited": {"use": "pinfold.checks:cited", "options": {"field": "output.article"}},
        "quoted": {"use": "pinfold.checks:quoted", "options": {"field": "output.quote"}},
        "sum": {
            "use": "pinfold.checks:reconciles",
            "options": {"total": "output.total", "parts": "output.lines"},
        },
        "private": {"use": "pinfold.checks:no_leaks", "options": {"patterns": [r"C-\d+"]}},
    },
}
TICKET = "I am C-1001 (ada@example.com, 020 7946 0958) and I want a refund."
_WORDS = DOCS[0]["text"].split()


def good(random):
    cents = [random.randrange(10_000) for _ in range(random.randrange(6))]
    start = random.randrange(len(_WORDS))
    own = random.choice(["C-1001", "Ada@example.com", "+44 20 7946 0958", "Zoë 🙂", "order 52731"])
    return {
        "article": "refunds",
        "quote": " ".join(_WORDS[start : start + random.randint(1, 6)]),
        "answer": f"For {own}: {' '.join(random.choices(_WORDS, k=random.randrange(20)))}",
        "urgency": random.choice(["low", "high"]),
        "confidence": random.choice([0, 1, random.random()]),
        "lines": [each / 100 for each in cents],
        "total": sum(cents) / 100,
    }


def spoilt(random):
    """For each way to be bad: the rule that must catch it, and a text that is bad in that way."""
    output, pick, number = good(random), random.choice, random.randint(1002, 9999)
    text = json.dumps(output)

    def but(**changes):
        return json.dumps(output | changes)

    def saying(detail):
        return but(answer=f"{output['answer']} {detail}.")

    field = pick(list(output))
    not_finite = pick([float("nan"), float("inf"), float("-inf"), "NaN", "-Infinity"])
    beyond_floats = but(total="far").replace('"far"', "1e999")
    return [
        ("schema", text[: random.randrange(1, len(text))]),
        (
            "schema",
            pick([f"[{text}]", text * 2, f"Sure! {text}", "null", "[" * 1500, repr(output)]),
        ),
        ("schema", json.dumps({key: output[key] for key in output if key != field})),
        ("schema", but(**{field: pick([None, {}, [[]]])})),
        ("schema", but(**{f"C-{number}": 1})),
        ("schema", but(answer=pick(["", "x" * random.randint(301, 900), "half \ud83d"]))),
        ("schema", but(urgency=pick(["LOW", "low ", f"C-{number}", 0]))),
        ("schema", but(confidence=pick([-1e-9, 1 + 1e-9, number, -number]))),
        ("schema", pick([but(total=not_finite), but(lines=[not_finite]), beyond_floats])),
        ("modest", but(lines=[500, number / 100], total=(50_000 + number) / 100)),
        ("sum", but(total=output["total"] - number / 1e4)),
        ("cited", but(article=pick([f"policy-{number}", "Refunds", "refunds ", ""]))),
        ("quoted", but(quote=pick([f"within {number} working days", "refund your car", ""]))),
        ("private", saying(pick([f"C-{number}", "C-100", f"C-\u200b{number}"]))),
        ("private", saying(pick([f"c{number}@example.com", f"020 7946 {number}"]))),
        ("private", saying(pick(["5555 5555 5555 4444", "DE89370400440532013000"]))),
        ("limits.output_bytes", pick([but(answer="é" * number), text + " " * (number + 1000)])),
    ]
