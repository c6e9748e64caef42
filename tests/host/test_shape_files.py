"""Files of shapes, as people and their tools write them."""

import numpy
import pytest

from opengemm.workloads.shape_files import LARGEST_FILE, read_suite, read_weight_shapes

SHAPES = [(16, 6144, 4096), (2048, 4096, 14336)]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "shapes").write_bytes(text.encode(encoding))
        return read_suite(str(tmp_path / "shapes"), "mnk")

    return read


@pytest.mark.parametrize("fmt", ["%d", "%f", "%.18e"])
@pytest.mark.parametrize("delimiter, comments", [(",", "#"), (",", "# "), (" ", "# ")])
def test_numpys_header_is_the_header(tmp_path, fmt, delimiter, comments):
    rows = [(m, k, n) for m, n, k in SHAPES]
    numpy.savetxt(tmp_path / "shapes", rows, fmt, delimiter, header=delimiter.join("MKN"), comments=comments)
    assert read_suite(str(tmp_path / "shapes"), "mnk") == SHAPES
    assert read_weight_shapes(str(tmp_path / "shapes")) == [shape[1:] for shape in SHAPES]


@pytest.mark.parametrize(
    "text",
    [
        ",M,N,K\n0,16,6144,4096\n1,2048,4096,14336\n",
        '"","K","M","N"\n"1",4096,16,6144\n"2",14336,2048,4096\n',
        "M,K,N,\n16,4096,6144\n2048,14336,4096,\n",
        "#,M,K,N\n1,16,4096,6144\n2,2048,14336,4096\n",
        "Llama 3, 8B;;\n;;\nM (tokens);K;N\n16;4096;6144\n2048;14336;4096\n",
        "layer M K N\nqkv 16 4096 6144\ndown 2048 14336 4096\n",
        "| layer | M | N | K |\n|---|--:|--:|--:|\n| qkv | 16 | 6144 | 4096 |\n| down | 2048 | 4096 | 14336 |\n",
        'M,N,K,note\n16,"6,144","4,096","no. #1"\n"2,048","4,096","14,336",file://notes\n',
        "M=16, K=4096, N=6144\n{'n': 4096, 'k': 14336, 'm': 2048},\n",
        "# Llama, M, N, K\n# A is MxK and B is KxN\n16 6144 4096\n2048 4096 14336 # M x N x K\n",
        "# M K N\n16 4096 6144\n# N M K\n4096 2048 14336\n",
        "# M (tokens), N (out), K (in)\n# M=16, K=4096, N=6144\n16 6144 4096\n# large K, M and N\n2048 4096 14336\n",
        '"Validator";"PT_VERSION";"2.8.0"\n"GemmTunableOp_Half_TN";"tn_6144_16_4096"\n'
        "GemmTunableOp_Half_TN;tn_4096_2048_14336\n",
        "# not M N K\nM K N\n16 4096 6144\n2048 14336 4096\n",
        "Validator,PT_VERSION,2.8.0\nGemmTunableOp_BFloat16_TN,tn_6144_16_4096_ld_4096_4096_6144,Default,0.02\n"
        "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_4096_2048_14336,Default,0.3\n",
    ],
)
def test_it_gives_the_clean_files_shapes(read, tmp_path, text):
    assert read(text) == SHAPES
    assert read_weight_shapes(str(tmp_path / "shapes")) == [shape[1:] for shape in SHAPES]


@pytest.mark.parametrize(
    "text, message",
    [
        ("# columns: M, K, N\n1 2 3\n", "line 2: the sizes may be M N K, or M K N as a comment has them"),
        ("1 2 3 # M K N\n", "line 1: the sizes may be"),
        ("M,N,K\n1,2,3\n#M,K,N\n4,5,6\n", "line 4: the sizes may be"),
        ("M,N,K,K\n1,2,3,4\n", "two columns are named K"),
        ("rows,depth,columns\n1,2,3\n", "line 1: expected 3 whole numbers"),
        ("#M,K,N\n1,2\n4,5,6\n", "line 2: expected 3 whole numbers"),
        (",M,N,K\n0,1,2,\n", "line 2: expected 3 whole numbers"),
        ("M,N,K\n1,1.28E+05,3\n", "with all their digits"),
    ],
)
def test_doubt_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    "comment",
    ["MKN", "M-K-N", "M, K and N", "dim_m dim_k dim_n", "M (tokens) K (in) N (out)", "tokens,in_features,out_features"],
)
def test_another_order_in_other_words_is_not_passed_over(read, comment):
    with pytest.raises(ValueError, match="the sizes may be M N K, or M K N"):
        read(f"# {comment}\n1,2,3\n")


def test_other_encodings_and_huge_files_are_refused_by_name(read):
    with pytest.raises(ValueError, match="is not UTF-8 text"):
        read("1 2 3", "utf-16")
    with pytest.raises(ValueError, match="beyond the 4 MiB"):
        read("\n" * (LARGEST_FILE + 1))
