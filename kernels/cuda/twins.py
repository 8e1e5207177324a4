"""Launching a twin: a PTX kernel of independent threads that has the parameters of a CPU kernel.

An array comes with its length, and `stream` as its key and counter. The length of a scratch array is that
of one thread's part. A twin of a kernel that returns a fault also takes the `call`, to reject it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..cpu import KERNELS
from ..shared.layout import OK
from ..shared.signatures import Parameter, parameters_of
from .launcher import THREADS, Launcher, many_blocks, take_draws

_SCRATCH_WORDS = 2**24  # About 130 MB. Past that, fewer threads share the tasks.


def _words(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> Iterator[Any]:
    for parameter, given in zip(parameters, arguments, strict=False):
        if parameter.members:
            yield from _words(parameter.members, given)
        elif parameter.name == "stream":
            yield from take_draws(given, arguments[-1].size)
        elif parameter.is_array:
            yield from (given, given.size)
        else:
            yield float(given) if parameter.dtype == "float64" else int(given)


def twin(
    name: str, tasks: Callable[..., int] | None = None, called: str | Callable[..., str] = ""
) -> Callable[..., int]:
    """Return the function that launches a twin. Its last array has an entry for each draw.

    Args:
        name: That of both kernels.
        tasks: How many threads it can use, as a function of the parameters that it names; by default one for
            each entry of its last array.
        called: What a fault calls it, or such a function that says so; by default `name`.
    """
    kernel = KERNELS[name]
    parameters, rejects = parameters_of(kernel.function), kernel.function.__annotations__["return"] == "int"
    count_of = kernel.of_arguments(tasks) if tasks else lambda arguments: arguments[-1].size
    lengths_of = kernel.scratch and kernel.of_arguments(kernel.scratch)
    name_of = kernel.of_arguments(called) if callable(called) else lambda _: called or name

    def launch(gpu: Launcher, *arguments: Any) -> int:
        count, threads = count_of(arguments), THREADS
        scratch: list[Any] = []
        if lengths_of:
            lengths = list(map(int, lengths_of(arguments)))
            count = max(1, min(count, _SCRATCH_WORDS // max(sum(lengths), 1)))
            threads = min(count, THREADS)
            for length, parameter in zip(lengths, parameters[len(arguments) :], strict=True):
                scratch += gpu.driver.empty(many_blocks(count) * threads * length, parameter.dtype), length
        call = gpu.new_call(name_of(arguments)) if rejects else ()
        gpu.driver.launch(
            name, many_blocks(count), threads, (*_words(parameters, arguments), *scratch, *call)
        )
        return OK

    return launch
