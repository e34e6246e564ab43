"""Helpers for testing agents, tools, and any trio code that can be cancelled."""

from ._scripted import ScriptedModel, Turn

__all__ = ["ScriptedModel", "Turn"]
