"""OpenTelemetry spans and metrics for replies, requests and tool calls. Needs the extra `otel`."""

try:
    from ._tracing import Tracing
except ImportError as error:
    raise ImportError(
        f"trio_agent.otel needs the OpenTelemetry API: pip install 'trio-agent[otel]' ({error})",
        name=error.name,
    ) from None

__all__ = ["Tracing"]
