"""Refusing a draw or a change that a framework's transform would record once, or run a second time.

Every such call asks, so each framework that is loaded gets probes of a few tens of nanoseconds. They read
private names. If one of those is gone, every call takes the closer look, which needs none.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

Probe = tuple[Callable[[], object], tuple[object, ...]]  # A function, and its results outside any transform.

_EAGER_TRACES = ("EvalTrace", "JVPTrace", "LinearizeTrace", "JaxprTrace")  # `grad` runs its function anew.
_TORCH_RECORDERS = {
    "torch.fx._symbolic_trace": "torch.export or torch.fx",
    "torch.jit._trace": "torch.jit.trace",
}


def _jax_probes(jax: Any) -> list[Probe]:
    core, config = jax._src.core, jax._src.config
    current = (core if hasattr(core, "trace_state") else config).trace_state.get_local
    return [(current, (config.config_ext.unset, core.eval_trace._weakref, None))]


def _jax_transform(jax: Any) -> str | None:
    with jax.extend.core.take_current_trace() as trace:
        kinds = []
        while trace is not None:
            kinds.append(type(trace).__name__)
            trace = getattr(trace, "parent_trace", None)
    if all(kind in _EAGER_TRACES for kind in kinds):
        return None
    mapped = any("Batch" in kind or "Map" in kind for kind in kinds)
    traced = mapped or isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
    return "a JAX transform such as jit, scan or vmap" if traced else None


def _torch_probes(torch: Any) -> list[Probe]:
    flag = partial(getattr, torch.fx._symbolic_trace, "_is_fx_tracing_flag")
    flags = flag, torch._C._is_tracing, torch._C._are_functorch_transforms_active
    return [(torch._C._current_graph_task_id, (-1,)), *((probe, (False,)) for probe in flags)]


def _callers() -> Iterator[tuple[str, str]]:
    frame = inspect.currentframe()
    while frame:
        yield str(frame.f_globals.get("__name__")), frame.f_code.co_name
        frame = frame.f_back


def _torch_transform(torch: Any) -> str | None:
    for module, function in _callers():
        if module in _TORCH_RECORDERS:
            return _TORCH_RECORDERS[module]
        if module.startswith("torch._functorch") and "vmap" in function:
            return "torch.vmap"
        # Other libraries' activation checkpoints are laid out like torch's.
        if "checkpoint" in module and function in ("recompute_fn", "backward"):
            return "an activation checkpoint's second pass"
    return None


def _tensorflow_probes(tensorflow: Any) -> list[Probe]:
    graphs = sys.modules["tensorflow.python.framework.ops"]._default_graph_stack
    return [(partial(getattr, graphs, "stack"), ([],))]


def _tensorflow_transform(tensorflow: Any) -> str | None:
    return "tf.function" if tensorflow.inside_function() else None


# For each framework, a name that it has once it is imported, its probes, and its closer look.
_FRAMEWORKS = {
    "jax": ("numpy", _jax_probes, _jax_transform),
    "torch": ("compile", _torch_probes, _torch_transform),
    "tensorflow": ("inside_function", _tensorflow_probes, _tensorflow_transform),
}
_modules = sys.modules
_module_count = 0  # When `_probes` was chosen.
_probes: list[Probe] = []


def _loaded() -> list[tuple[Any, Any, Any]]:
    return [
        (_modules[name], probes, look)
        for name, (attribute, probes, look) in _FRAMEWORKS.items()
        if hasattr(_modules.get(name), attribute)
    ]


def _choose_probes() -> None:
    global _module_count, _probes
    count, chosen = len(_modules), []
    try:
        for module, probes, _ in _loaded():
            chosen += probes(module)
        for probe, _ in chosen:
            probe()
    except (AttributeError, KeyError):
        chosen = [(object, ())]
    _probes, _module_count = chosen, count


def _look_closer() -> None:
    if "jax" in _modules:
        import jax.extend.core  # noqa: F401
    for module, _, look in _loaded():
        if transform := look(module):
            raise RuntimeError(
                f"This call is inside {transform}, so it would not happen exactly once each time that the "
                "function runs. Draw and store outside the function, and pass the batch in. Under JAX's "
                "transforms, the classes of arraysample.integrations.jax work too."
            )


def refuse_transforms() -> None:
    if len(_modules) != _module_count:
        _choose_probes()
    for probe, calm in _probes:
        if probe() not in calm:
            return _look_closer()
