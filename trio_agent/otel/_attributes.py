"""Names and attributes that several kinds of span have.

The GenAI conventions' names are spelled out, because no stable package holds them.
"""

from typing import Any

from opentelemetry.trace import Span, StatusCode

from .. import Usage

Attributes = dict[str, Any]

INTERRUPTED = "trio_agent.interrupted"
ESTIMATED = "trio_agent.usage.estimated"


def span_name(operation: str, subject: str | None) -> str:
    return f"{operation} {subject}" if subject else operation


def known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def of_model(model: str | None, provider: str | None) -> Attributes:
    return known({"gen_ai.request.model": model, "gen_ai.provider.name": provider})


def of_usage(usage: Usage) -> Attributes:
    return known(
        {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
            # The conventions' earlier name for the same count, which users' dashboards read.
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            "trio_agent.usage.cost": None if usage.cost is None else float(usage.cost),
            ESTIMATED: usage.estimated,
        }
    )


def mark_failed(span: Span, kind: str, message: str | None) -> Attributes:
    """Returns the attribute that it has set, which the span's metric needs too."""
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, message)
    return {"error.type": kind}


def mark_interrupted(span: Span) -> Attributes:
    """Returns the attribute that it has set, which the span's metric needs too."""
    span.set_attribute(INTERRUPTED, True)
    return {INTERRUPTED: True}
