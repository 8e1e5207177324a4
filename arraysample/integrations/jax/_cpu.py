"""A program as a script for the CPU's handler, and the error of a step that a kernel refused."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import threading
from ctypes import POINTER, c_int64, c_void_p

import numpy as np

from ..._checks.inputs import index_error, no_mass_error, value_error
from ..._checks.slots import join_error, slots_error
from ...kernels.cpu import KERNELS, loader, xla
from ...kernels.shared.layout import BAD_INDEX, BAD_JOIN, BAD_RANGE, BAD_VALUE, FAULT_BITS, OK
from ...kernels.shared.signatures import flattened, parameters_of
from ...kernels.shared.tree import root
from . import _interface
from ._inputs import as_pairs, beta_error
from ._program import Array, Group, Program, Table, expectation_error

_lock = threading.Lock()
_NUMBERS = {name: number for number, name in enumerate(sorted(KERNELS), 1)}
_table = (c_void_p * (len(_NUMBERS) + 1))()
# By the names of their scripts. A script holds no address, since JAX may keep it on disk.
_programs: dict[int, Program] = {}


def script(program: Program) -> np.ndarray:
    """Return the script that `kernels.cpu.xla` describes, and load its kernels."""
    buffers = {number: at for at, number in enumerate(program.operands(), 1)}
    buffers |= {number: ~at for at, number in enumerate(program.results(), 1)}
    sizes = [memory.length * memory.dtype.itemsize for memory in program.arrays]
    steps: list[int] = []
    links: list[int] = []
    words: list[int] = []
    own: list[int] = []  # The words that point to others.

    def add(word: int | Array) -> None:
        if isinstance(word, Array):
            links.extend((len(words), buffers[word.number], sizes[word.number]))
        words.append(0 if isinstance(word, Array) else word)

    for kernel, grouped in program.steps:
        arguments = [
            one for given in grouped for one in (given.members if isinstance(given, Group) else [given])
        ]
        _table[_NUMBERS[kernel]] = KERNELS[kernel].code().run
        starts = {}
        for table in (given for given in arguments if isinstance(given, Table)):
            starts[table] = len(words)
            for word in table.words:
                add(word)
        steps += _NUMBERS[kernel], len(words)
        for given in arguments:
            if isinstance(given, Array) and given.number is None:
                words += 0, 0
            elif isinstance(given, Array):
                add(given)
                add(sizes[given.number] // given.dtype.itemsize)
            elif isinstance(given, Table):
                own.append(len(words))
                words += 8 * starts[given], len(given.words)
            else:
                add(np.float64(given).view(np.int64).item() if isinstance(given, float) else given)
    for at in own:
        links += at, ~0, 8 * len(words)
    name = int.from_bytes(hashlib.sha256(repr(program).encode()).digest()[:7], "little")
    _programs[name] = program
    header = name, len(program.steps), len(links) // 3, len(words)
    return as_pairs(np.array([*header, *steps, *links, *words], np.int64))


def _arrays_of(kernel: str, address: int) -> dict[str, np.ndarray]:
    """Return a kernel's arrays where they lie, by name, from the words that its `run` took."""
    arrays, words, at = {}, ctypes.cast(address, POINTER(c_int64)), 0
    for parameter in flattened(parameters_of(KERNELS[kernel].function)):
        if parameter.is_array and words[at]:
            size = words[at + 1] * np.dtype(parameter.dtype).itemsize
            arrays[parameter.name] = np.frombuffer(
                (ctypes.c_char * size).from_address(words[at]), parameter.dtype
            )
        at += 1 + parameter.is_array
    return arrays


def _refusal(program: Program, step: int, fault: int, address: int) -> Exception:
    (kernel, arguments), (shape, limit, bounds, names) = program.steps[step], program.entries
    arrays = _arrays_of(kernel, address)
    if kernel == "expect":
        return expectation_error(arguments[-1], arrays["word"].item(), *arrays.get("value", ()))
    if fault % 2**FAULT_BITS == BAD_JOIN:
        place, column = divmod(fault >> FAULT_BITS, len(names))
        return join_error(names[column], place % shape[-1], "done must be true at the step before")
    written = arrays.get("written", arrays.get("ring[1]"))
    if fault == BAD_INDEX and written is not None and "drawn" not in arrays:
        return slots_error(arrays["indices"].reshape(shape), np.minimum(written, limit // len(written)))
    if fault == BAD_INDEX:
        return index_error(arrays["indices"].reshape(shape), "indices", limit)
    if fault == BAD_VALUE and "targets" in arrays:
        total = arrays["nodes"].item(root(arrays["meta"]))
        return value_error(arrays["targets"].reshape(shape), bounds._replace(high=total))
    if fault == BAD_VALUE:
        return value_error(
            arrays["priorities" if "priorities" in arrays else "values"].reshape(shape), bounds
        )
    return beta_error(arrays["beta"].item()) if fault == BAD_RANGE else no_mass_error()


@ctypes.CFUNCTYPE(c_void_p, POINTER(c_int64))
def _hook(told: ctypes.Array) -> int | None:
    frame, name, step, fault, words = told[:5]
    if fault == OK:
        _interface.answer(frame)
        return None
    try:
        message = str(_refusal(_programs[name], step, fault, words))
    except BaseException as error:  # ctypes would swallow even an interrupt, and XLA would then carry on.
        message = f"arraysample refused a call, and met {error!r} while it said why."
    return _interface.new_error(frame, message)


@functools.cache
def _registered() -> str:
    _interface.check(_interface.probe())
    _table[0] = ctypes.cast(_hook, c_void_p)
    _interface.register("arraysample", c_void_p(KERNELS["xla_handler"].code().callback))
    return "arraysample"


def target() -> str:
    """Return the name under which XLA knows the handler."""
    with _lock:
        return _registered()


loader.SYMBOLS[xla.TABLE] = ctypes.addressof(_table)
