"""What the simulator reports, and where in the source it happened."""

from typing import Literal, NamedTuple

Kind = Literal[
    "deadlock",
    "endless-loop",
    "out-of-bounds",
    "misaligned",
    "poison",
    "race",
    "missing-fence",
    "barrier",
    "descriptor",
    "launch",
    "tensor-memory",
    "illegal-instruction",
    "trap",
    "unsupported",
    "work-limit",
]


class Line(NamedTuple):
    file: str
    number: int


Place = tuple[Line, ...]  # a source line, then the lines that it was inlined at


def describe_place(place: Place) -> str:
    if not place:
        return "an unknown line"
    first, *callers = (f"{line.file}:{line.number}" for line in place)
    return f"{first} (from {', '.join(callers)})" if callers else first


class SimulationError(RuntimeError):
    """The program did something that a GPU would refuse, hang on, or get right only by luck."""

    def __init__(self, kind: Kind, problem: str) -> None:
        super().__init__(kind, problem)
        self.kind = kind
        self.problem = problem
        # Filled in on the way out, by whoever knows them.
        self.kernel: str | None = None
        self.place: Place = ()
        self.instruction: str | None = None
        self.cta: tuple[int, int, int] | None = None
        self.warp: int | None = None

    @property
    def file(self) -> str | None:
        return self.place[0].file if self.place else None

    @property
    def line(self) -> int | None:
        return self.place[0].number if self.place else None

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.problem}"]
        if self.instruction:
            lines.append(f"  at {describe_place(self.place)}: {self.instruction}")
        if self.kernel:
            lines.append(f"  in {self.kernel}" + (f", CTA {self.cta}, warp {self.warp}" if self.cta else ""))
        return "\n".join(lines)


class UnsupportedError(SimulationError):
    """The program may be right, but it uses something that the simulator does not model."""

    def __init__(self, what: str) -> None:
        super().__init__("unsupported", f"the simulator does not know {what}")
        self.args = (what,)


class WorkLimitError(SimulationError):
    """The launch would take too long."""

    def __init__(self, finding: str, setting: str = "work_limit") -> None:
        super().__init__("work-limit", f"{finding}. Simulate a smaller problem, or raise {setting}")
        self.finding = finding
        self.args = (finding, setting)
