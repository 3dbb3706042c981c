"""`python -m tests.paddle.ops.op_list` rewrites the list of ops in docs/programs.md."""

import textwrap
from pathlib import Path

import jaxfluid as jf

PAGE = Path(__file__).parents[3] / "docs/programs.md"


def current_page():
    """The page, with the ops that the table has now."""
    protobuf, pir = (set(jf.paddle.supported_ops(format)) for format in ("protobuf", "pir"))
    groups = {"Both formats": protobuf & pir, "Protobuf": protobuf - pir, "PIR": pir - protobuf}
    lists = (f"**{title}:** {', '.join(sorted(names))}." for title, names in groups.items())
    manual = PAGE.read_text(encoding="utf-8").partition("**Both formats:**")[0]
    return manual + "\n\n".join(textwrap.fill(text, 100) for text in lists) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
