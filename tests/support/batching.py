"""What the batching tests share. The makers import their framework only when they are called."""

import importlib
from typing import Any, NamedTuple

import pytest


class Pair(NamedTuple):
    left: Any
    right: Any


def maker(module, function):
    def make(*arguments):
        return getattr(importlib.import_module(module), function)(*arguments)

    framework = module.partition(".")[0]
    return pytest.param(make, marks=pytest.mark.needs(framework), id=framework)


TORCH, JAX = maker("torch", "tensor"), maker("jax.numpy", "array")
