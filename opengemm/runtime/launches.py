"""The launches that a C entry makes. Only its host code knows their sizes, so that is run, and the kernels are not."""

from typing import Any

from opengemm.codegen.source import Source
from opengemm.runtime.plan import bind_entry
from opengemm.sim import Library, Settings
from opengemm.sim.host.build import build
from opengemm.sim.host.dry_runtime import UNREAD_ADDRESS, DryRuntime, Launch
from opengemm.spec.op import Op
from opengemm.spec.problem import Call


class DryRun:
    """A source, loaded against a stand-in for a typical GPU of its architecture."""

    def __init__(self, source: Source) -> None:
        built = build(source)
        self._source, self._runtime = source, DryRuntime(built, source.arch, Settings(sms=None, strict=False))
        self._library = Library(built, self._runtime)

    def launches(self, name: str, op: Op[Any], call: Call[Any], takes_scalars: bool) -> list[Launch]:
        plan = bind_entry(self._library, self._source, name, op, call, takes_scalars)
        pointers = [UNREAD_ADDRESS + layout.misalignment for layout in op.layouts(call).values()]
        scalars = call.scalars.values() if takes_scalars else ()
        workspace = [] if plan.workspace_bytes is None else [UNREAD_ADDRESS]
        self._runtime.launches = []
        if status := plan.entry(*pointers, *scalars, *workspace, None):
            raise plan.error(status)
        return self._runtime.launches
