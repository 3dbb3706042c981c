"""The `jaxfluid` command: it parses, calls the library, and prints."""

from jaxfluid.cli._commands import main as main
