"""Refusing a draw or a change that a framework's transform would record once, or run a second time.

Every such call asks, so each framework that is loaded gets a quick probe. Those read private
names. If one of those is gone, every call takes the closer look, which needs none.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

Probe = Callable[[], object]  # Its result is false outside any transform.

_EAGER_TRACES = ("EvalTrace", "JVPTrace", "LinearizeTrace", "JaxprTrace")  # `grad` runs its function anew.
_TORCH_RECORDERS = {
    "torch.fx._symbolic_trace": "torch.export or torch.fx",
    "torch.jit._trace": "torch.jit.trace",
}


def _jax_probe(jax: Any) -> Probe:
    core, config = jax._src.core, jax._src.config
    current = (core if hasattr(core, "trace_state") else config).trace_state.get_local
    eager = config.config_ext.unset, core.eval_trace._weakref, None
    return lambda: current() not in eager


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


def _torch_probe(torch: Any) -> Probe:
    fx, tracing, task = torch.fx._symbolic_trace, torch._C._is_tracing, torch._C._current_graph_task_id
    mapping = torch._C._are_functorch_transforms_active
    return lambda: fx.CURRENT_PATCHER is not None or tracing() or mapping() or task() != -1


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


def _tensorflow_probe(tensorflow: Any) -> Probe:
    graphs = sys.modules["tensorflow.python.framework.ops"]._default_graph_stack
    return lambda: graphs.stack


def _tensorflow_transform(tensorflow: Any) -> str | None:
    return "tf.function" if tensorflow.inside_function() else None


# For each framework, a name that it has once it is imported, its probe, and its closer look.
_FRAMEWORKS = {
    "jax": ("numpy", _jax_probe, _jax_transform),
    "torch": ("compile", _torch_probe, _torch_transform),
    "tensorflow": ("inside_function", _tensorflow_probe, _tensorflow_transform),
}
_modules = sys.modules
_module_count = 0  # When `_probes` was chosen.
_probes: list[Probe] = []


def _loaded() -> list[tuple[Any, Any, Any]]:
    return [
        (_modules[name], probe, look)
        for name, (attribute, probe, look) in _FRAMEWORKS.items()
        if hasattr(_modules.get(name), attribute)
    ]


def _choose_probes() -> None:
    global _module_count, _probes
    count = len(_modules)
    try:
        chosen = [probe_of(module) for module, probe_of, _ in _loaded()]
        for probe in chosen:
            probe()
    except (AttributeError, KeyError):
        chosen = [lambda: True]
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
    for probe in _probes:
        if probe():
            return _look_closer()
