"""Translate a PTX kernel to C++, one statement for each instruction. What is not known raises."""

from __future__ import annotations

import re
from typing import NamedTuple

from tests.support.emulator.compiler import header

SPECIAL_REGISTERS = {
    "%tid.x": "thread.id",
    "%ntid.x": "block_size",
    "%ctaid.x": "block_id",
    "%nctaid.x": "block_count",
}

# An opcode without its types, and its result from sources a, b, c and d. T is the instruction's type,
# W an integer twice as wide, and N the width in bits.
ARITHMETIC = {
    "mov": "{a}",
    "cvta.to.global": "{a}",
    "add": "{a} + {b}",
    "add.rn": "{a} + {b}",
    "sub": "{a} - {b}",
    "sub.rn": "{a} - {b}",
    "mul.rn": "{a} * {b}",
    "mul.lo": "{W}({a}) * {b}",
    "mul.hi": "{W}({a}) * {b} >> {N}",
    "mad.lo": "{W}({a}) * {b} + {c}",
    "div": '{b} ? {a} / {b} : throw "division by zero"',
    "rem": '{b} ? {a} % {b} : throw "division by zero"',
    "div.rn": "{a} / {b}",
    "rcp.rn": "1 / {a}",
    "neg": "-{a}",
    "abs": "{a} < 0 ? -{a} : {a} + 0",
    "min": "{a} < {b} || {b} != {b} ? {a} : {b}",
    "max": "{a} > {b} || {b} != {b} ? {a} : {b}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "{N} == 1 ? !{a} : ~u64({a})",
    "shl": "u128({a}) << at_most({b}, {N})",
    "shr": "s128({a}) >> at_most({b}, {N})",
    "bfe": "{a} >> {b} & low_bits({c})",
    "bfi": "({b} & ~(low_bits({d}) << {c})) | ({a} & low_bits({d})) << {c}",
    "selp": "{c} ? {a} : {b}",
}
# Sources whose type is not the instruction's, by their position among the sources.
SOURCE_TYPES = {
    "shl": {1: "u32"},
    "shr": {1: "u32"},
    "bfe": {1: "u32", 2: "u32"},
    "bfi": {2: "u32", 3: "u32"},
    "selp": {2: "pred"},
}
# Comparisons that end in u are also true when either side is NaN.
COMPARISONS = {
    "eq": "{a} == {b}",
    "ne": "{a} < {b} || {a} > {b}",
    "lt": "{a} < {b}",
    "le": "{a} <= {b}",
    "gt": "{a} > {b}",
    "ge": "{a} >= {b}",
    "equ": "!({a} < {b} || {a} > {b})",
    "neu": "{a} != {b}",
    "ltu": "!({a} >= {b})",
    "leu": "!({a} > {b})",
    "gtu": "!({a} <= {b})",
    "geu": "!({a} < {b})",
    "nan": "{a} != {a} || {b} != {b}",
    "num": "{a} == {a} && {b} == {b}",
}
ROUNDINGS = {"rzi": "trunc", "rmi": "floor", "rpi": "ceil", "rni": "nearbyint"}
ATOMICS = {
    "add": "old + value",
    "max": "old > value ? old : value",
    "min": "old < value ? old : value",
    "exch": "value",
}
TYPE = re.compile(r"[usbf]\d+|pred")


class Instruction(NamedTuple):
    opcode: str  # Without its types: "ld.global".
    types: list[str]
    operands: list[str]


def to_cpp(ptx: str) -> str:
    """Return a C++ source that exports `launch`, for the one kernel in `ptx`."""
    entry = re.search(r"\.entry \w+\((.*?)\)[^{]*\{(.*)\}", re.sub(r"//.*", "", ptx), re.DOTALL)
    if entry is None or ".func" in ptx:
        raise NotImplementedError("The PTX must hold one kernel, with every function inlined.")
    translator = _Translator(re.findall(r"\.param \.[usbf]64 (\w+)", entry[1]))
    body = "\n".join(filter(None, (translator.line(line.strip()) for line in entry[2].splitlines())))
    return (
        f"const int REGISTERS = {len(translator.registers) + 1};\n{header('threads.hpp')}\n"
        "static Stop resume(Thread& thread) {\nu64* r = thread.registers;\n"
        f"switch (thread.resume_at) {{\ncase 0:\n{body}\n}}\nreturn ENDED;\n}}\n"
    )


def _width(kind: str) -> int:
    return 1 if kind == "pred" else int(kind[1:])


def _doubled(kind: str) -> str:
    return f"{'s' if kind[0] == 's' else 'u'}{2 * _width(kind)}"


def _elements(operand: str) -> list[str]:
    """Split a vector operand such as `{%r1, %r2}`. A plain operand is a vector of one."""
    return [part.strip() for part in operand.strip("{}").split(",")]


class _Translator:
    def __init__(self, parameters: list[str]) -> None:
        self.parameters = parameters
        self.registers: dict[str, int] = {}
        self.scopes: list[set[str]] = []
        self.resume_points = 0

    def line(self, text: str) -> str:
        if text == "{":
            self.scopes.append(set())
        elif text == "}":
            self.scopes.pop()
        elif text.startswith(".reg") and self.scopes:
            self.scopes[-1].update(re.findall(r"(%?\w+)\s*[,;]", text))
        elif text.endswith(":"):
            return text.replace("$", "") + ";"
        elif text and not text.startswith((".reg", ".pragma")):
            return self.statement(text)
        return ""

    def statement(self, text: str) -> str:
        match = re.fullmatch(r"(?:@(!?)(\S+)\s+)?([a-z][\w.]*)\s*(.*);", text)
        if match is None:
            raise NotImplementedError(f"The emulator cannot read `{text}`.")
        negation, guard, name, operands = match.groups()
        words = name.split(".")
        instruction = Instruction(
            ".".join(word for word in words if not TYPE.fullmatch(word)),
            [word for word in words if TYPE.fullmatch(word)],
            re.findall(r"\{.*?\}|[^,\s]+", operands),
        )
        try:
            code = getattr(self, f"emit_{words[0]}", self.arithmetic)(instruction)
        except KeyError as error:
            raise NotImplementedError(f"The emulator does not know `{text}`.") from error
        return f"if ({negation}{self.read(guard, 'pred')}) {{ {code} }}" if guard else f"{{ {code} }}"

    # Operands

    def register(self, name: str) -> str:
        if any(name in scope for scope in self.scopes):
            name = f"scoped {name}"
        elif not re.fullmatch(r"%[a-z]+\d+", name):
            raise KeyError(name)
        return f"r[{self.registers.setdefault(name, len(self.registers))}]"

    def read(self, operand: str, kind: str) -> str:
        if operand in SPECIAL_REGISTERS:
            return f"{kind}({SPECIAL_REGISTERS[operand]})"
        if re.match(r"0[dfDF]", operand):
            return f"as<{kind}>(0x{operand[2:]}ull)"
        if re.match(r"-?\d", operand):
            return f"{kind}({operand.rstrip('U')}ull)"
        return f"as<{kind}>({self.register(operand)})"

    def write(self, operand: str, kind: str, value: str) -> str:
        return f"{self.register(operand)} = bits({kind}({value}));"

    def resume_point(self) -> int:
        self.resume_points += 1
        return self.resume_points

    def access(self, address: str, kind: str, count: int, code: str) -> str:
        """Wrap `code`, which reaches `count` checked elements at `address` through `memory`."""
        base, _, offset = address.strip("[]").partition("+")
        pointer = f"checked({self.register(base)} + {offset or 0}, {count} * sizeof({kind}))"
        return f"MAYBE_PREEMPT({self.resume_point()}) {kind}* memory = ({kind}*){pointer}; {code}"

    # Instructions

    def arithmetic(self, instruction: Instruction) -> str:
        opcode, types, (target, *sources) = instruction
        template, kind = ARITHMETIC[opcode], types[0]
        if opcode == "bfe" and kind[0] == "s":
            raise KeyError("a signed bit field")
        if opcode in ("add", "sub") and kind[0] == "f":
            raise KeyError("a float operation that the GPU may fuse")
        kinds = SOURCE_TYPES.get(opcode, {})
        values = {"abcd"[k]: self.read(source, kinds.get(k, kind)) for k, source in enumerate(sources)}
        return self.write(target, kind, template.format(W=_doubled(kind), N=_width(kind), **values))

    def emit_mul(self, instruction: Instruction) -> str:
        opcode, (kind,), (target, a, b) = instruction
        if opcode != "mul.wide":
            return self.arithmetic(instruction)
        wide = _doubled(kind)
        return self.write(target, wide, f"{wide}({self.read(a, kind)}) * {self.read(b, kind)}")

    def emit_mov(self, instruction: Instruction) -> str:
        _, (kind,), (target, source) = instruction
        half = _width(kind) // 2
        if source.startswith("{"):
            low, high = (self.read(part, f"b{half}") for part in _elements(source))
            return self.write(target, kind, f"{low} | u64({high}) << {half}")
        if target.startswith("{"):
            low, high = _elements(target)
            whole = self.read(source, kind)
            return self.write(low, f"b{half}", whole) + self.write(high, f"b{half}", f"{whole} >> {half}")
        return self.arithmetic(instruction)

    def emit_setp(self, instruction: Instruction) -> str:
        opcode, (kind,), (target, a, b) = instruction
        template = COMPARISONS[opcode.removeprefix("setp.")]
        return self.write(target, "pred", template.format(a=self.read(a, kind), b=self.read(b, kind)))

    def emit_cvt(self, instruction: Instruction) -> str:
        opcode, (to, kind), (target, source) = instruction
        value = self.read(source, kind)
        if opcode not in ("cvt", "cvt.rn"):
            value = f"{ROUNDINGS[opcode.removeprefix('cvt.')]}({value})"
            value = value if to[0] == "f" else f"saturate<{to}>({value})"
        return self.write(target, to, value)

    def emit_ld(self, instruction: Instruction) -> str:
        opcode, (kind,), (targets, address) = instruction
        if opcode == "ld.param":
            word = self.parameters.index(address.strip("[]"))
            return self.write(targets, kind, f"as<{kind}>(parameters[{word}])")
        _require_global(opcode)
        loads = [self.write(target, kind, f"memory[{k}]") for k, target in enumerate(_elements(targets))]
        return self.access(address, kind, len(loads), " ".join(loads))

    def emit_st(self, instruction: Instruction) -> str:
        opcode, (kind,), (address, sources) = instruction
        _require_global(opcode)
        stores = [f"memory[{k}] = {self.read(source, kind)};" for k, source in enumerate(_elements(sources))]
        return self.access(address, kind, len(stores), " ".join(stores))

    def emit_atom(self, instruction: Instruction) -> str:
        opcode, (kind,), (target, address, source) = instruction
        result = ATOMICS[opcode.removeprefix("atom.").removeprefix("global.")]
        code = f"{kind} old = *memory, value = {self.read(source, kind)}; *memory = {result};"
        return self.access(address, kind, 1, code + self.write(target, kind, "old"))

    def emit_bar(self, instruction: Instruction) -> str:
        if instruction != ("bar.sync", [], ["0"]):
            raise KeyError("a barrier for part of a block")
        return f"YIELD({self.resume_point()}, AT_BARRIER)"

    def emit_bra(self, instruction: Instruction) -> str:
        return f"goto {instruction.operands[0].replace('$', '')};"

    def emit_ret(self, instruction: Instruction) -> str:
        return "return ENDED;"


def _require_global(opcode: str) -> None:
    if not re.fullmatch(r"(ld|st)(\.global)?(\.v[24])?", opcode):
        raise KeyError(opcode)
