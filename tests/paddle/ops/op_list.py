"""`python -m tests.paddle.ops.op_list` rewrites the lists in docs/ops.md."""

import textwrap
from pathlib import Path

import jaxfluid as jf
from jaxfluid.paddle.ops import EXCEPTIONS

PAGE = Path(__file__).parents[3] / "docs/ops.md"


def current_page():
    """The page, with the ops that the table has now."""
    protobuf, pir = (set(jf.paddle.supported_ops(format)) for format in ("protobuf", "pir"))
    groups = {"Both formats": protobuf & pir, "Protobuf": protobuf - pir, "PIR": pir - protobuf}
    lists = (f"**{title}:** {', '.join(sorted(names))}." for title, names in groups.items())
    manual = PAGE.read_text(encoding="utf-8").partition("**Both formats:**")[0]
    rows = "".join(f"| `{name}` | {why} |\n" for name, why in sorted(EXCEPTIONS.items()))
    exceptions = f"## Kernels that have no entry\n\n| Kernel | Why |\n|---|---|\n{rows}"
    return manual + "\n\n".join([*(textwrap.fill(text, 100) for text in lists), exceptions])


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
