"""Packing and our parsers, on what Hypothesis thinks of."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opengemm as og
from opengemm.codegen.manifest import read_manifest
from opengemm.formats.scales import from_blocked
from opengemm.ops.registry import OPS
from opengemm.spec.fields import format_fields, parse_fields
from opengemm.spec.gpu import parse_arch
from opengemm.tuning.store import parse_entry
from opengemm.workloads.shape_files import read_suite
from opengemm.workloads.shapes import parse_shape
from tests.released import ENTRIES

NAMES = st.from_regex(r"[a-z][a-z_]{0,8}", fullmatch=True).filter(lambda name: name not in ("true", "false"))
SHAPES = st.tuples(*[st.integers(0, 2**31)] * 3)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def random_bytes(seed, *shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@given(st.sampled_from(["e2m1", "e2m3", "e3m2"]), st.integers(1, 5), st.integers(1, 20), st.integers(0, 2**31))
def test_unpacking_and_packing_give_the_bytes_back(element, rows, triples, seed):
    packed = random_bytes(seed, rows, 3 * triples)
    assert torch.equal(og.pack(og.unpack(packed, element), element), packed)


@given(st.sampled_from(["e2m1", "e2m3", "e3m2"]), st.lists(st.floats(-64, 64, width=32), min_size=4, max_size=4))
def test_packing_takes_the_nearest_value(element, values):
    every = og.unpack(torch.arange(64, dtype=torch.uint8).repeat_interleave(3).view(64, 3), element)[:, 0].double()
    x = torch.tensor([values], dtype=torch.float64)
    assert torch.equal((og.unpack(og.pack(x, element), element) - x).abs(), (x[..., None] - every).abs().amin(2))


@given(st.integers(1, 300), st.integers(1, 11), st.integers(0, 2**31))
def test_blocked_scales_hold_each_scale_once(rows, cols, seed):
    scales = random_bytes(seed, rows, cols) | 1
    blocked = og.to_blocked(scales)
    assert torch.equal(from_blocked(blocked, rows, cols), scales) and blocked.count_nonzero() == rows * cols


@given(st.sampled_from([torch.bfloat16, torch.float16]), st.integers(1, 4), st.integers(1, 5), st.integers(0, 2**31))
def test_a_prepared_weight_keeps_its_codes(dtype, rows, chunks, seed):
    codes, ones = random_bytes(seed, rows, 16 * chunks), torch.full((rows, chunks), 127, dtype=torch.uint8)
    assert torch.equal(og.prepare_weight(codes, "mxfp4", scales=ones, dtype=dtype).dequantize(), og.unpack_e2m1(codes))
    int4 = og.prepare_weight(codes, "int4", scales=torch.ones(rows, chunks, dtype=dtype))
    assert torch.equal(int4.dequantize(), torch.stack([codes & 15, codes >> 4], 2).flatten(1) - 8.0)


@given(st.dictionaries(NAMES, st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | NAMES))
def test_fields_read_back_as_they_were_written(fields):
    assert repr(parse_fields(format_fields(fields))) == repr(fields)


@given(
    st.lists(SHAPES, min_size=1, max_size=4),
    st.sampled_from([" ", ",", ", ", ";", "\t", "x", " X "]),
    st.sampled_from(["\n", "\r\n", "  # a comment\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.permutations(range(3)),
)
def test_a_shapes_file_reads_the_same_however_it_is_written(tmp_path, shapes, separator, ending, encoding, order):
    lines = (separator.join(str(line[column]) for column in order) for line in ["MNK", *shapes])
    (tmp_path / "shapes").write_bytes(ending.join(lines).encode(encoding))
    assert read_suite(str(tmp_path / "shapes"), "mnk") == shapes


@pytest.mark.parametrize("parse", [parse_fields, parse_arch, lambda text: parse_shape(text, "mnk")])
@given(text=st.text() | st.text("0123456789.=,x -e_sma"))
def test_any_text_is_read_or_refused(parse, text):
    try:
        parse(text)
    except ValueError as error:
        assert "expected" in str(error) or "is not a GPU architecture" in str(error)


@given(st.text("mnkMNK0123456789,;\t \"'\n\r#\0x", max_size=40))
def test_any_shapes_file_is_read_or_refused_by_name(tmp_path, text):
    (tmp_path / "shapes").write_bytes(f"layer,m,n,k\n{text}".encode())
    try:
        assert {len(shape) for shape in read_suite(str(tmp_path / "shapes"), "mnk")} == {3}
    except ValueError as error:
        assert str(tmp_path / "shapes") in str(error)


@pytest.fixture(scope="module", params=["gemm", "rms_norm"])
def head(request):
    x = torch.empty(8, 64, dtype=torch.bfloat16, device="meta")
    source, _ = og.emit(request.param, x, x if request.param == "gemm" else x[0], arch="sm_90a", file=False)
    return source.split("\n\n")[0]


@given(data=st.data())
def test_a_head_with_any_value_changed_is_refused_or_describes_real_tensors(head, tmp_path, data):
    pair = data.draw(st.sampled_from([word for word in head[head.index("// opengemm:") :].split() if "=" in word]))
    value = data.draw(NAMES | st.integers(-3, 2**65) | st.floats() | st.sampled_from(["true", "f32", "e4m3", "sm_70"]))
    (tmp_path / "k.cu").write_text(head.replace(f" {pair}", f" {pair.split('=')[0]}={value}"))
    try:
        manifest = read_manifest(tmp_path / "k.cu", OPS)
    except ValueError as error:
        assert "is damaged" in str(error)
    else:
        assert all(isinstance(layout.dtype, torch.dtype) for layout in manifest.op.layouts(manifest.call).values())


@given(data=st.data())
def test_a_stored_entry_with_any_value_changed_is_refused_or_is_plain_numbers(data):
    entry = json.loads(json.dumps(data.draw(st.sampled_from(ENTRIES))))
    holder = data.draw(st.sampled_from([entry, entry["problem"], entry["config"]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(JSON | st.integers(0, 300))
    try:
        parsed = parse_entry(entry, OPS)
    except ValueError:
        return
    assert parsed is None or {type(value) for value in vars(parsed[2]).values()} <= {int, bool}
