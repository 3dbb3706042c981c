import inspect
import re
from pathlib import Path

import jaxfluid as jf

PAGE = Path(__file__).resolve().parents[2] / "docs" / "trainer.md"


def test_the_page_and_the_docstring_list_every_argument():
    tables = re.findall(r"(?m)^\| Argument \|.*\n.*\n((?:\|.*\n)+)", PAGE.read_text("utf-8"))
    listed = re.findall(r"(?m)^\| `(\w+)` \| (\S*) ?\|", "".join(tables))
    arguments = inspect.signature(jf.Trainer).parameters
    assert dict(listed) == {
        name: "" if p.default is p.empty else repr(p.default).replace("'", '"')
        for name, p in arguments.items()
    }
    described = jf.Trainer.__doc__.partition("Args:")[2].partition("Attributes:")[0]
    assert set(re.findall(r"(?m)^ +(\w+): ", described)) == set(arguments)
