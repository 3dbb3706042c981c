"""A command's help, the same in every release of typer."""

from typing import Any

from typer.core import TyperArgument, TyperCommand


class PlainCommand(TyperCommand):
    """Shows each argument as its metavar is written, without added braces or Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = [
            p.get_help_record(ctx) for p in self.get_params(ctx) if not isinstance(p, TyperArgument)
        ]
        for title, rows in (
            ("Arguments", self._arguments()),
            ("Options", [*filter(None, options)]),
        ):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[tuple[str, str]]:
        arguments = (p for p in self.params if isinstance(p, TyperArgument))
        return [(argument.metavar or "", argument.help or "") for argument in arguments]
