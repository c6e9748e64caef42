"""Turns a kernel's statements into the listing that the interpreter reads.

Calls are inlined, and their parameters live in local memory. Each register, variable and special register becomes the
number of a slot, and each label the number of an instruction. The lines of a listing are:

    bytes <of parameters> <of static shared memory> <of local memory>
    slot <bits> <kind> <value>
    place <the source line of the instructions that follow>
    op <opcode> <guard, or -> <where lanes that part here meet again, or -1> <operand> ...
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from opengemm.sim.errors import describe_place
from opengemm.sim.ptx.flow import Exits, rejoins
from opengemm.sim.ptx.parser import CARRY, Function, Module, Scope, Statement, Variable, split_operands

RESERVED_SHARED_BYTES = 1024  # the system's, at the start of each CTA's shared memory

_NAME = re.compile(r"(?<![\w$%.])[A-Za-z_$%][\w$%.]*")
_SPECIAL = re.compile(
    r"%(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.[xyz]|%(laneid|warpid|n?smid|cluster_n?ctarank"
    r"|lanemask_(eq|lt|le|gt|ge)|(dynamic|total)_smem_size|is_explicit_cluster)|WARP_SZ"
)
_USES_CARRY = re.compile(r"(add|sub|mad)(c\b|.*\.cc\b)")
_ZERO_AND_SINK = ((32, "constant", 0), (64, "register", 0))


def align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


@dataclass(eq=False)
class Program:
    kernel: Function
    listing: str = ""
    statements: list[Statement] = field(default_factory=list)  # that each instruction came from
    variables: list[Variable] = field(default_factory=list)  # those in global memory, as slots number them
    offsets: dict[Variable, int] = field(default_factory=dict)  # of kernel parameters and shared variables
    parameter_bytes: int = 0
    static_shared_bytes: int = 0
    local_bytes: int = 0


@dataclass(eq=False)
class _Frame:
    """One inlined copy of a function."""

    function: Function
    caller: "_Frame | None"
    locals: dict[Variable, int] = field(default_factory=dict)
    registers: dict[tuple[Scope, str], str] = field(default_factory=dict)
    pcs: list[int] = field(default_factory=list)  # of each statement, and of the end
    jumps: list[tuple[Exits, int]] = field(default_factory=list)  # to statements


@dataclass
class _Op:
    opcode: str
    guard: str
    operands: list[str]
    exits: Exits


def lower(module: Module, kernel: Function) -> Program:
    return _Lowering(module, kernel).program


class _Lowering:
    def __init__(self, module: Module, kernel: Function) -> None:
        self._module = module
        self._ops: list[_Op] = []
        self._slots: list[tuple[int, str, object]] = list(_ZERO_AND_SINK)
        self._shared_slots: dict[object, str] = {"_": "%1"}  # those that all frames share
        self.program = program = Program(kernel)
        for parameter in kernel.parameters:
            program.offsets[parameter] = align(program.parameter_bytes, parameter.alignment)
            program.parameter_bytes = program.offsets[parameter] + parameter.size
        frame = _Frame(kernel, None)
        self._inline(frame)
        self._add(frame, Statement(None, "exit", [], module.scope, ()))
        self._lay_out_shared_memory()
        program.listing = "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        program = self.program
        yield f"bytes {program.parameter_bytes} {program.static_shared_bytes} {program.local_bytes}"
        for bits, kind, value in self._slots:
            yield f"slot {bits} {kind} {program.offsets[value] if isinstance(value, Variable) else value}"
        meetings, place = rejoins([op.exits for op in self._ops]), None
        for pc, (op, statement) in enumerate(zip(self._ops, program.statements, strict=True)):
            if statement.place != place:
                yield f"place {describe_place(place := statement.place)}"
            rejoin, targets = meetings.get(pc, pc + 1), ",".join(map(str, op.exits.jumps))
            operands = [*op.operands, f"{{{targets}}}" if op.operands else targets] if targets else op.operands
            yield " ".join(["op", op.opcode, op.guard, str(-1 if rejoin is None else rejoin), *operands])

    def _inline(self, frame: _Frame) -> None:
        for statement in frame.function.statements:
            frame.pcs.append(len(self._ops))
            if callee := self._callee(frame, statement):
                self._inline(callee)
            else:
                self._add(frame, statement)
        frame.pcs.append(len(self._ops))
        for exits, index in frame.jumps:
            exits.jumps.append(frame.pcs[index])

    def _callee(self, frame: _Frame, statement: Statement) -> _Frame | None:
        """None for recursive, indirect and external calls, which are left to the handler of `call`."""
        if statement.opcode not in ("call", "call.uni") or statement.guard:
            return None
        function = self._module.functions.get(next(one for one in statement.operands if one[0] != "("))
        outer: _Frame | None = frame
        while outer and outer.function is not function:
            outer = outer.caller
        if function is None or outer:
            return None
        names = [name for one in statement.operands if one[0] == "(" for name in split_operands(one[1:-1])]
        passed = zip(function.results + function.parameters, map(statement.scope.variable, names), strict=True)
        return _Frame(function, frame, {inner: self._local_offset(frame, given) for inner, given in passed if given})

    def _add(self, frame: _Frame, statement: Statement) -> None:
        opcode, operands, scope = statement.opcode, statement.operands, statement.scope
        name = opcode.partition(".")[0]
        jumps: list[int] = []
        if name == "ret":
            opcode, jumps = ("bra", [len(frame.function.statements)]) if frame.caller else ("exit", [])
        elif name in ("bra", "brx"):
            *operands, label = operands
            jumps = scope.targets_of(label)
        elif _USES_CARRY.match(opcode):
            operands = [*operands, CARRY]
        elif name in ("ld", "st") and (base := _NAME.search(operands[name == "ld"])):
            variable = scope.variable(base[0])
            if variable and self._is_local(variable):
                opcode = re.sub(r"\.(param(::func)?|local)\b", "", opcode) + ".local"
        traps = name in ("trap", "brkpt") or "__assertfail" in operands
        exits = Exits([], bool(statement.guard) or not (jumps or traps or opcode == "exit"), traps)
        frame.jumps += [(exits, index) for index in jumps]

        def with_slots(text: str) -> str:
            return _NAME.sub(lambda match: self._slot(frame, scope, match[0]), text)

        guard = with_slots(statement.guard.replace(" ", "")) if statement.guard else "-"
        self._ops.append(_Op(opcode, guard, [with_slots(operand) for operand in operands], exits))
        self.program.statements.append(statement)

    def _slot(self, frame: _Frame, scope: Scope, name: str) -> str:
        """A name that stands for none stays as it is."""
        if register := scope.register(name):
            owner, bits = register
            if (owner, name) not in frame.registers:
                halves = [self._new_slot(min(bits, 64), "register", 0) for _ in range(-(-bits // 64))]
                frame.registers[owner, name] = halves[0] if bits <= 64 else f"{{{','.join(halves)}}}"
            return frame.registers[owner, name]
        variable = scope.variable(name)
        if variable and self._is_local(variable):
            return str(self._local_offset(frame, variable))
        key = variable or name
        if key in self._shared_slots:
            return self._shared_slots[key]
        if variable and variable.space in ("shared", "param"):
            slot = self._new_slot(64, "shared" if variable.space == "shared" else "parameter", variable)
        elif variable:
            slot = self._new_slot(64, "variable", len(self.program.variables))
            self.program.variables.append(variable)
        elif _SPECIAL.fullmatch(name):
            slot = self._new_slot(1 if name == "%is_explicit_cluster" else 32, "special", name.lstrip("%"))
        else:
            return name
        return self._shared_slots.setdefault(key, slot)

    def _new_slot(self, bits: int, kind: str, value: object) -> str:
        self._slots.append((bits, kind, value))
        return f"%{len(self._slots) - 1}"

    def _is_local(self, variable: Variable) -> bool:
        return variable.space == "local" or (variable.space == "param" and variable not in self.program.offsets)

    def _local_offset(self, frame: _Frame, variable: Variable) -> int:
        if variable not in frame.locals:
            frame.locals[variable] = align(self.program.local_bytes, variable.alignment)
            self.program.local_bytes = frame.locals[variable] + variable.size
        return frame.locals[variable]

    def _lay_out_shared_memory(self) -> None:
        shared = [key for key in self._shared_slots if isinstance(key, Variable) and key.space == "shared"]
        offsets, end = self.program.offsets, RESERVED_SHARED_BYTES
        for variable in sorted(shared, key=lambda one: (one.size == 0, one.order)):
            offsets[variable] = align(end, variable.alignment if variable.size else max(variable.alignment, 16))
            end = offsets[variable] + variable.size
        offsets.update({variable: end for variable in shared if variable.size == 0})
        self.program.static_shared_bytes = end - RESERVED_SHARED_BYTES
