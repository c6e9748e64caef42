"""The values for the templates that all GEMM kernels share."""

from collections.abc import Mapping
from typing import Any

from opengemm.ops.gemm import wording
from opengemm.ops.gemm.decoding import decode_values, decoded_first
from opengemm.ops.gemm.operands import Workspace, operand_values
from opengemm.ops.gemm.problem import GATED, GemmProblem
from opengemm.ops.gemm.tensors import AXES, slots
from opengemm.ops.gemm.tiling import TiledConfig, Tiling, piece_bytes, stores_by_tma

_FLOAT_TYPES = {"f32": "float", "bf16": "Bf16", "f16": "F16"}

Members = dict[str, tuple[str, str | None]]  # of the C++ Arguments: each one's type, and what the launcher assigns


def shared_context(
    problem: GemmProblem, config: TiledConfig, fused: bool = False, piece_buffers: int | None = None
) -> dict[str, Any]:
    """`fused` is whether B is decoded in the kernel. `piece_buffers` is None in a kernel that has no TMA."""
    workspace, has_tma, stacked = Workspace(), piece_buffers is not None, problem.batch > 0
    operands = {name: operand_values(problem, name, fused, workspace) for name in "ab"}
    x, y = ("b", "a") if config.swap_ab else ("a", "b")
    sides = [_side(problem, "x", operands[x]), _side(problem, "y", operands[y])]
    store = _store(problem, config, piece_buffers)
    repacks = problem.repack_a or problem.repack_b
    members = {**_input_members(problem, sides, fused, has_tma), **_output_members(store), **_epilogue_members(problem)}
    order = "{kN, static_cast<int>(m)}" if config.swap_ab else "{static_cast<int>(m), kN}"
    schedule = f"{{{order}, static_cast<int>(batch){', groups' * problem.grouped}}}" if stacked else order
    return {
        "purpose": wording.purpose(problem),
        "includes": [*["cuda.h"] * has_tma, "cuda_runtime.h", "stdint.h", *["string.h"] * repacks],
        "has_tma": has_tma,
        "persistent": has_tma and config.split_k == 1,
        "tiling": Tiling.of(config),
        "fused": fused,
        "accumulator_type": "int32_t" if problem.mma_format.a.is_integer else "float",
        "output_type": {"f32": "float", "s32": "int32_t"}.get(problem.out, "uint16_t"),
        "mma_shape_and_types": _mma_sync(problem, config),
        "operands": list(operands.values()),
        "sides": sides,
        "decode": decode_values(problem) if problem.decoded else None,
        "decodes_first": bool(decoded_first(problem, fused)),
        "groups_place": problem.grouped and workspace.take("(batch + 1) * sizeof(Group)"),
        "workspace": workspace,
        "members": [f"{kind} {name};" for name, (kind, _) in members.items()],
        "assignments": {"schedule": schedule, **{name: value for name, (_, value) in members.items() if value}},
        "extra_inputs": ", sfb" if fused and problem.format.scale else "",
        "tma_store": store["by_tma"],
        "store": store,
        **_stacking_values(problem),
        **_epilogue_values(problem, config),
    }


def _mma_sync(problem: GemmProblem, config: TiledConfig) -> str:
    entry = problem.mma_format
    x, y = (entry.b, entry.a) if config.swap_ab else (entry.a, entry.b)
    sums = "s32" if x.is_integer else "f32"
    return f"m16n8k{256 // x.bits}.row.col.{sums}.{x.name}.{y.name}.{sums}"


def _stacking_values(problem: GemmProblem) -> dict[str, Any]:
    """A batch or groups add a third coordinate to every box."""
    axes = ["col", "row", *(["matrix"] if problem.batch else [])]
    return {
        "stacked": problem.batch > 0,
        "rank": len(axes),
        "coordinates": ", ".join(f"int {axis}" for axis in reversed(axes)),
        "box": lambda first: f"{{{', '.join(f'%{first + i}' for i in range(len(axes)))}}}",
        "box_operands": ", ".join(f'"r"({axis})' for axis in axes),
        "tile_rest": ", matrix, rows, cols" if problem.grouped else ", matrix" if problem.batch else "",
        "bounds": "strip" if problem.grouped else "arguments.schedule",
    }


def _side(problem: GemmProblem, name: str, operand: Mapping[str, Any]) -> dict[str, Any]:
    """X or Y, as a loader sees it."""
    start, extent, size, sharers = {
        "x": ("tile.row", "rows", "kTileRows", "kPatchCols"),
        "y": ("tile.col", "cols", "kTileCols", "kPatchRows"),
    }[name]
    return {
        "name": name,
        "upper": name.upper(),
        "operand": operand["name"],
        "start": start,
        "extent": extent,
        "size": size,
        "sharers": sharers,
        # The rows that this CTA's stage holds. They differ from the tile's only in a Blackwell pair.
        "first": start,
        "held": size,
        "transposed": operand["transposed"],
        "squares": " | kSquareStride" * operand["transposed"],
        # A box can be cut to the last rows only if boxes start at multiples of their height.
        "has_edge": not operand["transposed"] and not (problem.grouped and operand["name"] == "a"),
        "matrix": "" if not problem.batch else "tile.matrix, " if operand["is_stack"] else "0, ",
    }


def _store(problem: GemmProblem, config: TiledConfig, piece_buffers: int | None) -> dict[str, Any]:
    contiguous = stores_by_tma(problem, config.swap_ab)
    by_tma = contiguous and piece_buffers is not None
    direct = not by_tma or problem.out_order == "col" or problem.grouped
    by_pairs = contiguous and not by_tma and problem.out_order == "row" and not problem.is_gated
    strides = [
        "1" if problem.out_order == "col" else "out_row_stride",
        "1" if problem.out_order == "row" else "out_col_stride",
    ]
    row_stride, col_stride = reversed(strides) if config.swap_ab else strides
    is_stack, halved = problem.batch > 0 and not problem.grouped, " / 2" * problem.is_gated
    extent = f"kN{halved}, m" if config.swap_ab else f"m, kN{halved}"
    stacking = ", batch, out_batch_stride * kOutputBytes" if is_stack else ", 1, 0" * problem.grouped
    matrix = "strip.matrix, " if is_stack else "0, " * problem.grouped
    passed = {"matrix_stride": "out_batch_stride"} if is_stack else {}
    passed.update(row_stride=row_stride, col_stride=col_stride)
    unit_stride = next((name for name, value in passed.items() if value == "1"), "")
    passed.pop(unit_stride, None)
    return {
        "strides": list(passed),
        "unit_stride": unit_stride,
        "by_tma": by_tma,
        "direct": direct,
        "call": "store_strip" if by_tma and direct else "store_by_tma" if by_tma else "store_directly",
        "checks_alignment": by_tma and problem.out_order == "col",
        "by_pairs": by_pairs,
        "writes_pairs": by_pairs or (by_tma and not problem.is_gated),
        "is_stack": is_stack,
        "piece_bytes": piece_bytes(problem, Tiling.of(config).cols),
        "piece_place": f"{matrix}strip.row, strip.col" + (" / 2 + first" if problem.is_gated else " + 2 * first"),
        "buffers": piece_buffers,
        "map_type": f"CU_TENSOR_MAP_DATA_TYPE_UINT{problem.out_element.bits}",
        "matrix": f"{{out, {extent}, {row_stride} * kOutputBytes{stacking}}}",
        "output": f"{{static_cast<Output*>(out), {', '.join(passed.values())}}}",
    }


def _input_members(problem: GemmProblem, sides: list[dict[str, Any]], fused: bool, has_tma: bool) -> Members:
    members: Members = {}
    for side in sides:
        members[side["name"]] = ("CUtensorMap", None) if has_tma else ("Matrix", f"{side['operand']}_matrix")
    members.update({f"{side['name']}_edge": ("CUtensorMap", None) for side in sides if has_tma and side["has_edge"]})
    if problem.mma_format.scale:
        members.update(x_scales=("CUtensorMap", None), y_scales=("CUtensorMap", None))
    elif fused and problem.format.scale:
        members["x_scales"] = ("const Atom*", None if has_tma else "static_cast<const Atom*>(sfb)")
    return members


def _output_members(store: Mapping[str, Any]) -> Members:
    members: Members = {"d": ("CUtensorMap", None), "output": ("StridedOutput", store["output"])}
    members["tma_can_store"] = ("bool", None)
    present = (store["by_tma"], store["direct"], store["checks_alignment"])
    return {name: member for (name, member), needed in zip(members.items(), present, strict=True) if needed}


def _epilogue_members(problem: GemmProblem) -> Members:
    tensors, members = slots(problem, {"m": 1, "batch": 1}), Members()
    for name in filter(tensors.__contains__, ("scale_a", "scale_b", "c", "bias")):
        slot, element = tensors[name], _FLOAT_TYPES.get(getattr(problem, name), "float")
        strides = [f"{name}_{axis}_stride" if axis in slot.sizes and axis not in slot.fixed else "0" for axis in AXES]
        gap = " " if "0" in strides else "\n" + " " * len(f"  arguments.{name} = {{")
        members[name] = (f"Strided<{element}>", f"{{static_cast<const {element}*>({name}),{gap}{', '.join(strides)}}}")
    factors = {"alpha": problem.alpha, "beta": problem.c != "none"}
    return {**members, **{name: ("float", name) for name, present in factors.items() if present}}


def _epilogue_values(problem: GemmProblem, config: TiledConfig) -> dict[str, Any]:
    reads_inputs = {problem.c, problem.bias, problem.scale_a, problem.scale_b} != {"none"}
    narrow_types = sorted({problem.c, problem.bias} - {"none", "f32"})
    by_row = problem.c != "none" or problem.scale_a == "row"
    by_col = problem.c != "none" or problem.scale_b == "row" or problem.bias != "none"
    matrix = "strip.matrix" if problem.batch else "0"

    def read(name: str, row: str, col: str) -> str:
        if "n" in (row, col) and not problem.strided_along_n:
            return f"arguments.{name}.at({matrix}, {row.replace('n', '0')}, 0)[n]"
        return f"*arguments.{name}.at({matrix}, {row}, {col})"

    reads = {"c": read("c", "m", "n"), "bias": read("bias", "0", "n")}
    for name, row in (("scale_a", "m"), ("scale_b", "n")):
        if (kind := getattr(problem, name)) in ("tensor", "row"):
            reads[name] = read(name, row if kind == "row" else "0", "0")
    return {
        "epilogue_reads": reads,
        "epilogue_vectors": [name for name in reads if name != "c" and getattr(problem, name) != "none"],
        "spans_columns": by_col and problem.n % 8 == 0 and not (config.swap_ab or problem.strided_along_n),
        "value_type": "float" if problem.has_epilogue else "Accumulator",
        "input_parts": [*(f"common/{name}.cuh" for name in narrow_types), *["gemm/strided.cuh"] * reads_inputs],
        "epilogue_indices": "m" * by_row + "n" * by_col,
        "function": GATED.get(problem.activation, problem.activation),
        "paces_epilogue": False,
        "result": problem.out,
        "formula": wording.formula(problem),
    }
