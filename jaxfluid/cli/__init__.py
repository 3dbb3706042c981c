"""The `jaxfluid` command: it parses, calls the library, and prints."""

from jaxfluid.cli._main import main as main
