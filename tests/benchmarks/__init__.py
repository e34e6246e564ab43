"""What trio_agent costs beside a bare loop and two peers: see docs/performance.md."""
