"""The kernels of Paddle's API that have no entry, each with a reason that reads after its name."""

_VIEW = "it is a view of another tensor's memory, which Paddle does not put in a program"
_SPARSE = "it works on a sparse gradient, which only the backward part of a program holds"
_EXPERTS = "it works on the GPU buffers in which a cluster sends tokens to its experts"

EXCEPTIONS: dict[str, str] = {
    # Tied to files
    "decode_jpeg": "it decodes a file with NVIDIA's library; decode the image before the call",
    "read_file": "it reads a file; read it before the call",
    # Tied to a device
    "coalesce_tensor": "it lays parameters out in one block of memory, and no export holds it",
    "fp8_fp8_half_gemm_fused": "its only kernel is for GPUs with 8-bit floats",
    "restrict_nonzero": "its only kernel is for GPUs, and other builds of Paddle cannot export it",
    # Tied to a cluster
    "all_reduce": "it sums over the processes of a cluster",
    "moe_permute": _EXPERTS,
    "moe_unpermute": _EXPERTS,
    # Never in an exported program
    "as_strided": _VIEW,
    "elementwise_add": "only eager code has this name; a PIR program has add",
    "get_tensor_from_selected_rows": _SPARSE,
    "linear": "only eager code has this name; a program has matmul and add, or linear_v2",
    "merge_selected_rows": _SPARSE,
    "set": "it points a tensor at other memory, which only eager code can do",
    "tensor_unfold": _VIEW,
    "view_dtype": _VIEW,
    "view_shape": _VIEW,
}
