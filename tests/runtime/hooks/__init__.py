"""Hooks, made of plain functions."""

from trio_agent import Hook


def hook(**methods):
    return type("Made", (Hook,), {name: staticmethod(each) for name, each in methods.items()})()
