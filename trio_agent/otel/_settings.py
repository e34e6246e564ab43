"""`Settings`: what a `Tracing` was given."""

import attrs
from opentelemetry import trace

from ._attributes import Attributes, known, of_model
from ._metrics import Metrics


@attrs.frozen
class Settings:
    tracer: trace.Tracer
    metrics: Metrics
    capture_content: bool
    agent_name: str | None
    model: str | None = None
    provider: str | None = None

    @property
    def of_model(self) -> Attributes:
        return of_model(self.model, self.provider)

    @property
    def of_agent(self) -> Attributes:
        return known({"gen_ai.agent.name": self.agent_name})

    def message_of(self, error: Exception) -> str | None:
        """An error's message may quote a prompt, so it counts as content."""
        return str(error) if self.capture_content else None
