"""A benchmark's rows, as a table for people and as a JSON file."""

import datetime
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opengemm.build.cache import can_compile
from opengemm.build.toolchain import find_toolchain
from opengemm.cli.requests import call_fields
from opengemm.files.json_files import NotJson, read_json, require_readable_json
from opengemm.files.locks import guarded
from opengemm.files.writing import write_guarded
from opengemm.spec.gpu import Gpu
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.verify.bench import Measurement
from opengemm.version import VERSION

Row = dict[str, Any]

TABLE_HEAD = "| Problem | us | TFLOP/s | TB/s | Peer, us | Speed-up | Note |\n|---|--:|--:|--:|--:|--:|---|"


def make_row(op: Op[Any], call: Call[Any], measurement: Measurement, config: object, against: str = "torch") -> Row:
    microseconds = measurement.kernel_us
    return {
        **call_fields(op, call),
        "problem": problem_name(op, call, against),
        **dict(zip(op.size_names, op.shape_of(call), strict=False)),
        "status": measurement.status,
        "kernel_us": microseconds,
        "tflops": microseconds and op.flops(call) / microseconds / 1e6,
        "tbps": microseconds and op.bytes_moved(call) / microseconds / 1e6,
        "cublas_us": measurement.peer_us,
        "speedup": measurement.speedup,
        "note": measurement.note,
        "config": str(config),
        "faults": [fault._asdict() for fault in measurement.faults],
    }


def problem_name(op: Op[Any], call: Call[Any], against: str = "torch") -> str:
    return f"{op.name} {op.label(call)}" + ("" if against == "torch" else f", against {against}")


def table_line(row: Row) -> str:
    styles = {"kernel_us": ".2f", "tflops": ".1f", "tbps": ".2f", "cublas_us": ".2f", "speedup": ".3f"}
    figures = ["" if row.get(name) is None else format(row[name], style) for name, style in styles.items()]
    remark = " ".join(row["note"].split()) if row["status"] == "ok" else f"{row['status']}: {row['note']}"
    return f"| {' | '.join([row['problem'], *figures, remark])} |"


def summarise(rows: list[Row]) -> dict[str, Any]:
    speedups = [row["speedup"] for row in rows if row.get("speedup")]
    return {
        "rows": len(rows),
        "failed": sum(row.get("status") in ("incorrect", "error") for row in rows),
        "geomean_speedup": statistics.geometric_mean(speedups) if speedups else None,
        "lowest_speedup": min(speedups, default=None),
    }


def environment(gpu: Gpu) -> dict[str, Any]:
    return {
        "gpu": gpu.name,
        "arch": gpu.arch,
        "sms": gpu.sms,
        "opengemm": VERSION,
        "torch": torch.__version__,
        "nvcc": ".".join(map(str, find_toolchain(gpu.arch).release)) if can_compile(gpu.arch) else None,
        "date": datetime.date.today().isoformat(),
    }


def default_path(kind: str, gpu: Gpu) -> Path:
    return Path("results", f"{kind}_{re.sub(r'[^A-Za-z0-9]+', '_', gpu.name)}_{datetime.date.today()}.json")


def read_results(path: Path) -> tuple[str, dict[str, Row]]:
    """The GPU's name, and the rows by their problems."""
    document = _read(path)
    return document["env"]["gpu"], _latest_rows(document)


def _read(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = read_json(path)
    except NotJson as error:
        raise ValueError(f"{path} is not a results file of opengemm: {error}") from None
    try:
        names = [document["env"]["gpu"], *(row["problem"] for row in document["rows"])]
    except (KeyError, TypeError):
        names = [None]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{path} is not a results file of opengemm")
    return document


class ResultsFile:
    """Keeps all that the file had, except the figures that are measured again.

    `censor` is given the whole document before each save.
    """

    def __init__(self, path: Path, gpu: Gpu, censor: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> None:
        self.path, self.environment, self._censor = path, environment(gpu), censor
        self.more: dict[str, Any] = {}  # further top-level fields
        self._earlier = _latest_rows(self._on_disk())
        self.rows: dict[str, Row] = dict(self._earlier)
        path.parent.mkdir(parents=True, exist_ok=True)

    def save(self, aborted: bool) -> None:
        with guarded(self.path):
            document = self._on_disk()  # another run may have saved since
            latest = _latest_rows(document)
            for problem, row in self.rows.items():
                if row is self._earlier.get(problem):
                    continue
                if problem in latest:
                    latest[problem].update(row)
                else:
                    document["rows"].append(row)
            fields = {"env": self.environment, "summary": summarise(document["rows"]), "aborted": aborted, **self.more}
            for name, new in fields.items():
                old = document.get(name)
                document[name] = old | new if isinstance(old, dict) and isinstance(new, dict) else new
            data = json.dumps(self._censor(document), indent=1).encode()
            write_guarded(self.path, require_readable_json(self.path, data))

    def _on_disk(self) -> dict[str, Any]:
        if not (self.path.exists() and self.path.stat().st_size):
            return {"env": self.environment, "rows": []}
        try:
            document = _read(self.path)
        except ValueError as error:
            raise ValueError(f"{error}; choose another --output") from None
        if (theirs := document["env"]["gpu"]) != (ours := self.environment["gpu"]):
            raise ValueError(f"{self.path} holds results from {theirs}, not {ours}; choose another --output")
        return document


def _latest_rows(document: dict[str, Any]) -> dict[str, Row]:
    """A problem may have several rows."""
    return {row["problem"]: row for row in document["rows"]}
