"""Jumps, exits, traps, hints, and the register budget of warps."""

from opengemm.sim.errors import SimulationError, UnsupportedError
from opengemm.sim.instructions.table import instruction
from opengemm.sim.machine.addresses import locate
from opengemm.sim.machine.cluster import PREVIOUS_KERNEL, Cta
from opengemm.sim.machine.ordering import NOTHING_KNOWN, advance
from opengemm.sim.machine.warp import Group, Wait, Warp, wake
from opengemm.sim.ptx.decoder import Decoder
from opengemm.sim.ptx.program import Run
from opengemm.sim.values import Value, lanes_by_value


@instruction("bra", "ret")
def jump(d: Decoder) -> Run:
    d.skip("uni")
    if d.name == "ret" and d.in_kernel:
        return exit_thread(d)
    d.jumps_to(d.operands[0] if d.name == "bra" else None)
    jumps = d.op.jumps

    def run(group: Group, slots: list[Value]) -> None:
        group.pc = jumps[0]

    return run


@instruction("brx.idx")
def jump_by_index(d: Decoder) -> Run:
    d.skip("uni")
    index = d.source(d.operands[0], "u32")
    for label in d.jump_table(d.operands[1]):
        d.jumps_to(label)
    jumps = d.op.jumps

    def run(group: Group, slots: list[Value]) -> bool:
        rejoin = group.warp.program.flow.rejoin(group.pc - 1)
        for lanes, (choice,) in lanes_by_value(group.lanes, slots[index]):
            if choice >= len(jumps):
                raise SimulationError("out-of-bounds", f"index {choice} is outside a jump table of {len(jumps)}")
            if lanes == group.lanes:
                group.pc = jumps[choice]
            else:
                group.warp.split(group, lanes, jumps[choice], rejoin)
        return True

    return run


@instruction("exit")
def exit_thread(d: Decoder) -> Run:
    d.op.splits, d.op.falls_through = True, False

    def run(group: Group, slots: list[Value]) -> bool:
        group.warp.exit(group)
        return True

    return run


@instruction("trap", "brkpt", "call")
def trap(d: Decoder) -> Run:
    """Calls to functions of the same file never come here: the decoder inlines them."""
    name, message = d.name, None
    if name == "call":
        callee = next(operand for operand in d.operands if operand[0] != "(")
        if callee != "__assertfail":
            raise UnsupportedError(f"how to call {callee}: it runs no external, indirect or recursive calls")
        message = d.source(d.elements(d.operands[-1])[0])
        d.skip("uni")
    d.op.traps, d.op.falls_through = True, False

    def run(group: Group, slots: list[Value]) -> None:
        if message is None:
            raise SimulationError("trap", f"the kernel ran {name}")
        raise SimulationError("trap", f"an assertion failed: {_string_argument(group, slots[message])}")

    return run


def _string_argument(group: Group, parameter: int) -> str:
    memory, _, offsets = locate(group, "local", parameter, 8, group.warp.access("a call", writes=False))[0]
    address = int.from_bytes(memory.read(offsets[:1], 8)[0].tobytes(), "little")
    holder = group.warp.grid.memory.find(address, 1, "a string")
    return holder.data[address - holder.address :].tobytes().partition(b"\0")[0].decode(errors="replace")


@instruction("prefetch", "prefetchu", "cp.async.bulk.prefetch.tensor", "applypriority", "pmevent", "nanosleep")
@instruction("griddepcontrol.launch_dependents")
def hint(d: Decoder) -> Run:
    return d.nothing()


@instruction("createpolicy")
def create_cache_policy(d: Decoder) -> Run:
    d.nothing()
    return d.compute(d.target(d.operands[0]), [], lambda: 0)  # opaque, and there is no cache to obey it


@instruction("griddepcontrol.wait")
def wait_for_previous_kernel(d: Decoder) -> Run:
    ended = advance(NOTHING_KNOWN, PREVIOUS_KERNEL, 1)

    def run(group: Group, slots: list[Value]) -> None:
        group.warp.acquire(group.active, ended)

    return run


class _RegisterPool:
    """Counts registers per thread, summed over warps."""

    def __init__(self, cta: Cta) -> None:
        self.held: dict[Warp, int] = dict.fromkeys(cta.warps, cta.cluster.grid.launch.registers or 0)
        self.free = 0
        self.waits: list[Wait] = []


@instruction("setmaxnreg")
def set_register_count(d: Decoder) -> Run:
    grows, count = d.need("inc", "dec") == "inc", d.integer(d.operands[0])
    d.skip("sync", "aligned", "u32")
    d.op.splits = True

    def run(group: Group, slots: list[Value]) -> bool:
        warp = group.warp
        if not group.gather():
            return True
        if warp.grid.launch.registers is None:
            return False
        pool = warp.cta.state(_RegisterPool)
        more = count - pool.held[warp]
        if more and (more > 0) != grows:
            raise SimulationError("illegal-instruction", f"this asks for {count} registers, and has {pool.held[warp]}")
        if more > pool.free:
            pool.waits.append(group.block(lambda: f"{more} more registers; {pool.free} are free", retry=True))
            return True
        pool.free -= more
        pool.held[warp] = count
        wake(pool.waits)
        return False

    return run
