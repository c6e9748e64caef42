"""Splits PTX text into functions, variables and statements. It knows no instruction."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from opengemm.sim.errors import Line, Place, UnsupportedError

CARRY = "CC.CF"  # the carry flag, as one more register

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_TOP_LEVEL = re.compile(
    r"""\s*(?: \.(?:version|target|address_size|file)\b[^\n]*
             | \.section\b[^{]*\{[^}]*\}
             | \.pragma\b[^;]*;
             | (?P<function>(?:\.\w+\s+)*\.(?:entry|func)\b[^{;]*)(?P<end>[{;])
             | (?P<variable>[^;]+); )""",
    re.VERBOSE,
)
_IN_BODY = re.compile(r"\s*(?:\.loc\b(?P<loc>[^\n]*)|(?P<brace>[{}])|(?P<label>[\w$%]+)\s*:|(?P<statement>[^;]*);)")
_HEADER = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\[{(])+")
_VARIABLE = re.compile(r"((?:\.\w+(?:\s+\d+)?\s*)+?)\s([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?$", re.DOTALL)
_SPACES = ("param", "local", "shared", "const", "global")


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: str
    size: int  # 0 for dynamic shared memory
    alignment: int
    initial: tuple[str, ...]
    order: int  # of declaration

    @property
    def initial_bytes(self) -> bytes:
        try:
            return b"".join(_constant(text, self.type) for text in self.initial)
        except ValueError:
            raise UnsupportedError(f"the initial value of {self.name}, which holds an address") from None


@dataclass(eq=False)
class Scope:
    parent: "Scope | None"
    registers: dict[str, int] = field(default_factory=dict)  # widths, by name or by the prefix of a numbered range
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)

    def register(self, name: str) -> "tuple[Scope, int] | None":
        """The scope that declares it, and its width."""
        prefix = name.rstrip("0123456789")
        for scope in self._outwards():
            if bits := scope.registers.get(name) or scope.registers.get(prefix):
                return scope, bits
        return None

    def variable(self, name: str) -> Variable | None:
        return next((scope.variables[name] for scope in self._outwards() if name in scope.variables), None)

    def targets_of(self, label: str) -> list[int]:
        """The statement with this label, or those in this jump table."""
        owner = next(scope for scope in self._outwards() if label in scope.labels)
        if label in owner.jump_tables:
            return [index for entry in owner.jump_tables[label] for index in self.targets_of(entry)]
        return [owner.labels[label]]

    def _outwards(self) -> "Iterator[Scope]":
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


@dataclass(frozen=True)
class Statement:
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope
    place: Place


@dataclass(eq=False)
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]  # such as maxntid
    statements: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    functions: dict[str, Function]
    scope: Scope


def split_operands(text: str) -> list[str]:
    return _OPERAND.findall("".join(text.split()))


def _bits_of(type_name: str) -> int:
    """The width of a PTX type such as u32 or bf16x2."""
    if type_name == "pred":
        return 1
    width, _, count = type_name.lstrip("bfstu").partition("x")
    return int(width) * int(count or 1)


def _constant(text: str, type_name: str) -> bytes:
    bits = _bits_of(type_name)
    if text[:2].lower() in ("0f", "0d"):
        return bytes.fromhex(text[2:])[::-1]
    if type_name in ("f32", "f64"):
        return struct.pack("<f" if bits == 32 else "<d", float(text))
    return (int(text.rstrip("Uu"), 0) % 2**bits).to_bytes(bits // 8, "little")


def parse(text: str) -> Module:
    files = {int(number): name for number, name in _FILE.findall(text)}
    text = _COMMENT.sub(lambda match: match[1] or "", text).rstrip()
    module = Module({}, Scope(None, registers={CARRY: 32}))
    position = 0
    while position < len(text):
        match = _TOP_LEVEL.match(text, position)
        if not match:
            raise UnsupportedError(f"the PTX that starts {text[position : position + 60].strip()!r}")
        position = match.end()
        if match["variable"]:
            variable = _variable(match["variable"], position)
            module.scope.variables[variable.name] = variable
        elif match["end"] == "{":
            function = _header(match["function"])
            module.functions[function.name] = function
            position = _body(text, position, function, module.scope, files)
    return module


def _header(text: str) -> Function:
    match = _HEADER.search(text)
    if not match:
        raise UnsupportedError(f"the PTX declaration {text.strip()!r}")
    results, name, parameters, rest = match.groups("")
    directives = {
        directive: tuple(int(number) for number in re.findall(r"\d+", numbers))
        for directive, numbers in re.findall(r"\.(\w+)([\d\s,]*)", rest)
    }
    outputs, inputs = ([_variable(one, 0) for one in part.split(",") if one.strip()] for part in (results, parameters))
    return Function(name, outputs, inputs, directives)


def _variable(text: str, order: int) -> Variable:
    # What follows .ptr describes the memory pointed at, not this variable.
    match = _VARIABLE.match(re.sub(r"\.ptr\s*(\.(global|shared|const|local)\s*)?(\.align\s+\d+)?", "", text).strip())
    words = re.findall(r"\.(\w+)", match[1]) if match else []
    space = next((word for word in words if word in _SPACES), None)
    type_name = next((word for word in words if re.fullmatch(r"[bsuf]\d+", word)), None)
    if not (match and space and type_name):
        raise UnsupportedError(f"the PTX declaration {' '.join(text.split())[:80]!r}")
    element = _bits_of(type_name) // 8 * next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
    size = element
    for length in re.findall(r"\[(\d*)\]", match[3]):
        size *= int(length or 0)
    alignment = re.search(r"\.align\s+(\d+)", match[1])
    initial = tuple(re.findall(r"[^\s,{}]+", match[4] or ""))
    return Variable(match[2], space, type_name, size, int(alignment[1]) if alignment else element, initial, order)


def _body(text: str, position: int, function: Function, outer: Scope, files: dict[int, str]) -> int:
    """Reads statements up to the function's closing brace, and returns the position after it."""
    scope = Scope(outer, variables={one.name: one for one in function.results + function.parameters})
    places: dict[tuple[int, ...], Place] = {}
    place: Place = ()
    while scope is not outer:
        match = _IN_BODY.match(text, position)
        if not match:
            raise UnsupportedError(f"the PTX that starts {text[position : position + 60].strip()!r}")
        position = match.end()
        if match["loc"]:
            place = _place(match["loc"], files, places) or place
        elif match["brace"]:
            scope = Scope(scope) if match["brace"] == "{" else scope.parent or outer
        elif match["label"]:
            scope.labels[match["label"]] = len(function.statements)
        elif match["statement"].startswith("."):
            _declare(match["statement"], scope, position)
        elif instruction := _INSTRUCTION.match(match["statement"]):
            guard, opcode, operands = instruction.groups()
            function.statements.append(Statement(guard, opcode, split_operands(operands), scope, place))
    return position


def _declare(text: str, scope: Scope, order: int) -> None:
    if registers := re.match(r"\.reg\s*\.(pred|b?f16x2|bf16|[bsuf]\d+)\s+(.*)", text, re.DOTALL):
        for name in split_operands(registers[2]):
            scope.registers[name.partition("<")[0]] = _bits_of(registers[1])
    elif text.startswith(".branchtargets"):
        scope.jump_tables[next(reversed(scope.labels))] = split_operands(text.removeprefix(".branchtargets"))
    elif not text.startswith((".pragma", ".callprototype")):
        variable = _variable(text, order)
        scope.variables[variable.name] = variable


def _place(text: str, files: dict[int, str], places: dict[tuple[int, ...], Place]) -> Place:
    """An inlined line names only its direct caller, whose own callers an earlier .loc gave."""
    here = tuple(int(number) for number in text.partition(",")[0].split())
    caller = tuple(int(number) for number in text.partition("inlined_at")[2].split())

    def own(spot: tuple[int, ...]) -> Place:
        return (Line(files[spot[0]], spot[1]),) if spot and spot[1] and files.get(spot[0]) else ()

    places[here] = own(here) + (places.get(caller) or own(caller))
    return places[here]
