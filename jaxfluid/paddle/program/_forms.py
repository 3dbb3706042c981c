"""Reading the forms and the signature of an entry, whose notation `_table` describes."""

import inspect
import re
import typing
from collections.abc import Mapping

from jaxfluid.errors import ArgumentError

_FORM = re.compile(r"\s*([\w.|]+)\((.*)\)\s*(?:->(.+))?", re.DOTALL)


def parse(form: str) -> tuple[list[str], list[str], list[str]]:
    """The names of the op, its operands and its outputs."""
    if not (isinstance(form, str) and (match := _FORM.fullmatch(form))):
        raise ArgumentError(f"Cannot read the op form {form!r}. Write it like 'add(X, Y) -> Out'.")
    operands, outputs = (re.findall(r"[^,\s]+", part or "") for part in match.group(2, 3))
    return match[1].split("|"), operands, outputs


def parameter_of_slots(
    form: str, operands: list[str], parameters: Mapping[str, inspect.Parameter], is_pir: bool
) -> dict[str, str]:
    positional = (name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD)
    inputs: dict[str, str] = {}
    for index, operand in enumerate(operands):
        keyword, _, slots = operand.rpartition("=")
        name = operand if is_pir else keyword or next(positional, "")
        if name != "_" and name not in parameters:
            raise ArgumentError(f"The function has no parameter for {operand} in {form!r}. Add it.")
        inputs |= dict.fromkeys([str(index)] if is_pir else re.findall(r"[^|*]+", slots), name)
    return inputs


def pir_outputs(outputs: list[str], results: list[str]) -> tuple[str | None, ...]:
    places = {slot.rstrip("*"): str(index) for index, slot in enumerate(outputs)}
    return tuple(map(places.get, results))


def is_scalar(parameter: inspect.Parameter) -> bool:
    kind = parameter.annotation
    if kind is parameter.empty:
        return isinstance(parameter.default, int | float)
    if isinstance(kind, str):
        return kind.removesuffix(" | None") in ("int", "float", "bool")
    union = typing.get_origin(kind) in (typing.Union, type(int | None))
    return {*(typing.get_args(kind) if union else [kind])} <= {int, float, bool, type(None)}
