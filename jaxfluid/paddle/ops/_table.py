"""The op table. One entry, a decorated plain function, serves protobuf and PIR programs alike.

    bind(F.scatter, "scatter(X, Ids, Updates) -> Out", "scatter(x, index, updates)")

    @op("mul(X, Y) -> Out", ignore="scale_x scale_y")
    def mul(x, y, *, x_num_col_dims: int = 1): ...

The arithmetic is in `functional`. An entry translates the op's arguments for it, or for a function
of `jax.numpy` that means the same, and knows where older releases of Paddle differ.

**The function.** Positional parameters are tensors; one with a default may be missing.
Keyword-only parameters are attributes, with a default where old files lack them. List attributes
are lists. `dtype`, `in_dtype` and `out_dtype` arrive as `np.dtype` or None. It returns one value
for each output, as a tuple if there are several. Two keywords are special:

- `ctx`, an `OpContext`: the mode, random keys, the op's name and its declared outputs.
- `xp` marks an op that can run on the host. It is `numpy` if every input is a host value, and
  otherwise `jax.numpy`; the functions of `functional` that use `namespace()` follow it. Other
  entries get only JAX arrays, and dtypes as JAX narrows them.

An op with int64 or float64 results runs under `jax.enable_x64()`, and gets 64-bit arrays. If it has
float inputs it runs again in 32 bits, for the gradient.

Any NumPy array that an entry returns is a host value: known while tracing, and still 64 bits wide.
Under `jax.export` it may hold symbolic sizes, with dtype `object` (`_values` has helpers). If an
entry fails on those, or turns them into anything but integers, it runs again with `jax.numpy`.
Return a scalar as 0-d: it becomes `[1]` where the program declares that, as those before 2.5 do.

**The protobuf form** is `name|other_name(Slot, ...) -> Slot, ...`. The input slots go to the
positional parameters in order, and `Slot*` is a list. `keyword=Slot|OtherSlot` lets the first of
those slots that is filled override an attribute. Leave out outputs that nothing reads (`XShape`).

**The PIR form** is `name|other_name(parameter, ...)`, with the parameter that each operand goes to,
or `_` for one that cannot change the result. A list operand needs no mark. Results are the
function's in order, unless the form ends like `-> Out, _, State`, with the protobuf form's slots.
The in-place form, `name_`, is implied.

**A tensor that goes to a keyword** must be a host value, and arrives as a Python number if the
parameter is annotated `int`, `float` or `bool` (or one of those `| None`), else as a flat list.
One that is named in `traced=` may instead be a 0-d JAX array, or a list with such items.

**Shapes that depend on the data.** Most entries need nothing for these: they are traced with
symbolic sizes, as for an export, and run on padded arrays. An entry that itself decides a size, or
that works on packed sequences, gives `padded=`. It sees only fixed shapes. The tensors named there
arrive as `Padded`, with their sequences' lengths in `lod`, and it may return `Padded` results,
whose padding may hold anything. A size that is the same object as another is known to equal it, so
pass on `x.count` and `x.lod` themselves. An entry that knows no bound for a size takes the keyword
`bound=None`, and raises `Unbounded` to get one.

Loading reports every attribute, filled input slot and used output that the entry neither takes nor
declares harmless. Decorators stack, for forms that need different options.
"""

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax

from jaxfluid.errors import ArgumentError
from jaxfluid.paddle._graph import Declared

Function = TypeVar("Function", bound=Callable[..., Any])
TracedItems = Callable[[Mapping[str, Any], Declared], list[bool]]
# Bookkeeping and choices of kernel. `is_test` is among them because the caller chooses the mode.
HARMLESS = frozenset({
    "op_role", "op_role_var", "op_callstack", "op_namescope", "op_device", "with_quant_attr",
    "use_cudnn", "use_mkldnn", "use_onednn", "use_gpudnn", "use_quantizer", "mkldnn_data_type",
    "onednn_data_type", "force_cpu", "place", "place_type", "is_test", "name", "struct_name",
    "stop_gradient", "persistable", "trainable", "op_dist_attr", "chunk_id", "origin_id",
})  # fmt: skip
# What `only=` is for every entry that takes one of these keywords. Old files say "AnyLayout".
_KNOWN_VALUES = {
    "data_format": "NCHW NHWC NCDHW NDHWC NCL NLC NCW NWC NC AnyLayout".split(),  # noqa: SIM905
    "padding_algorithm": ["EXPLICIT", "SAME", "VALID"],
}
_SPECIAL = ("ctx", "xp", "bound")
_COUNT = re.compile("Ro[iI]sNum")
_FORM = re.compile(r"\s*([\w.|]+)\((.*)\)\s*(?:->(.+))?", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class OpContext:
    """What an entry with a `ctx` keyword can ask about the running op.

    Attributes:
        type: the op's name in the file.
        pir: whether the file is PIR.
        training: whether the program is in train mode.
        next_key: gives a fresh random key.
        outputs: the declared types of the variables of the first output.
        release: the major and minor number of the Paddle that wrote the file, such as `(2, 6)`.
        is_traced: whether the op comes from a live layer, and not from a file.
    """

    type: str
    pir: bool
    training: bool
    next_key: Callable[[], jax.Array]
    outputs: tuple[Declared, ...]
    release: tuple[int, int] = (3, 3)
    is_traced: bool = False


@dataclasses.dataclass(frozen=True)
class Entry:
    """How to run one op of one format.

    Attributes:
        inputs: each slot's parameter, or "_". Of two slots for one keyword, the first wins.
        outputs: for each of the function's results its slot, or None if this form has none.
        lists: the input slots that hold lists.
        scalars: the keywords that take a number, not a list.
        counts: the output slots that count the rows of a padded result, as `RoisNum` does.
        updates: from a parameter that is a buffer to the place of its new value in the results.
    """

    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    inputs: Mapping[str, str]
    outputs: tuple[str | None, ...]
    lists: frozenset[str]
    scalars: frozenset[str]
    rename: Mapping[str, str]
    defaults: Mapping[str, Any]
    only: Mapping[str, Collection[Any]]
    ignore: frozenset[str]
    traced: frozenset[str]
    traced_items: TracedItems | None
    selects: bool
    padded: frozenset[str] | None
    counts: frozenset[str | None]
    updates: Mapping[str, int]
    check: Callable[[Mapping[str, Any]], str | None] | None

    @property
    def is_structural(self) -> bool:
        """Whether it only passes values around, and so takes them as they are."""
        return self.function.__module__ == f"{__package__}._structure"

    def is_attribute(self, name: str) -> bool:
        found = self.parameters.get(name)
        return found is not None and found.kind == found.KEYWORD_ONLY and name not in _SPECIAL


# By whether the form is PIR's, and the op's name.
TABLE: dict[tuple[bool, str], Entry] = {}


def op(
    protobuf: str | None = None,
    *,
    pir: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    only: Mapping[str, Collection[Any]] | None = None,
    ignore: str | Collection[str] = (),
    traced: str | Collection[str] = (),
    traced_items: TracedItems | None = None,
    selects: bool = False,
    padded: str | Collection[str] | None = None,
    updates: Mapping[str, str] | None = None,
    check: Callable[[Mapping[str, Any]], str | None] | None = None,
) -> Callable[[Function], Function]:
    """Makes the decorated function run an op, in the programs that are loaded from then on.

        @jf.paddle.register_op("snake(X) -> Out", pir="snake(x)")
        def snake(x, *, alpha=1.0):
            return x + jnp.sin(alpha * x) ** 2 / alpha

    Positional parameters are the op's tensors, and keyword-only ones its attributes.

    Args:
        protobuf: the op's name and slots in a `__model__` or `.pdmodel`.
        pir: its name in a `.json`, with the parameter for each operand; or several such forms.
        rename: from an attribute's name in a file to the keyword that takes it.
        defaults: values for keywords that the file lacks, in place of the function's defaults.
        only: the supported values of attributes, under their new names, taken or not.
        ignore: the attributes and protobuf input slots that cannot change the result, as a
            collection or as one string of words.
        traced: the keywords that may get a traced value, likewise.
        traced_items: gets the keywords that are known at load and the declared first output;
            returns for each item of those lists whether it may be traced. By default all may.
        selects: whether each result holds only elements of the inputs, positions or sizes. Such
            an op stays in 32 bits while its inputs fit in them.
        padded: for an op whose result has a size that depends on the data, the tensors that it
            takes as `jf.paddle.Padded`, likewise. It returns such a result as a `Padded` too.
        updates: from a parameter whose variable is a buffer to the output with its new value.
        check: gets the keywords that are known at load; returns why they are unsupported, or None.
    """
    forms = [(False, protobuf)] if protobuf else []
    forms += [(True, form) for form in ([pir] if isinstance(pir, str) else pir)]
    if not forms:
        raise ArgumentError("Give the op a form, such as 'relu(X) -> Out' or pir='relu(x)'.")
    parsed = [_parse_form(form) for _, form in forms]

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        results = [slot.rstrip("*") for slot in parsed[0][2] if slot != "_"] or ["Out"]
        for name, slot in (updates or {}).items():
            if name not in parameters or slot not in results:
                raise ArgumentError(
                    f"updates= must lead from a parameter of the function to one of {results}, "
                    f"not from {name!r} to {slot!r}."
                )
        known = {name: values for name, values in _KNOWN_VALUES.items() if name in parameters}
        entries: dict[tuple[bool, str], Entry] = {}
        for (is_pir, form), (types, operands, outputs) in zip(forms, parsed, strict=True):
            slots = _pir_outputs(outputs or results, results) if is_pir else tuple(results)
            inputs = _parameter_of_slots(form, operands, parameters, is_pir)
            entry = Entry(
                function=function,
                parameters=parameters,
                inputs=inputs,
                outputs=slots,
                lists=frozenset(slot[:-1] for slot in operands if slot.endswith("*")),
                scalars=frozenset(name for name, p in parameters.items() if _is_scalar(p)),
                rename=rename or {},
                defaults=defaults or {},
                only={**known, **(only or {})},
                ignore=_words(ignore),
                traced=_words(traced),
                traced_items=traced_items,
                selects=selects,
                counts=frozenset(
                    s for s, n in zip(slots, results, strict=True) if _COUNT.search(n)
                ),
                padded=None if padded is None else _words(padded),
                updates={name: results.index(slot) for name, slot in (updates or {}).items()},
                check=check,
            )
            entries |= {(is_pir, name): entry for name in types}
        TABLE.update(entries)
        return function

    return register


def supported_ops(format: Literal["protobuf", "pir"] = "protobuf") -> list[str]:
    """The names of the ops that run in a `__model__` or `.pdmodel`, or in PIR's `.json`."""
    if format not in ("protobuf", "pir"):
        raise ArgumentError(f"format must be 'protobuf' or 'pir', not {format!r}.")
    control = {"if", "while"} if format == "pir" else {"conditional_block", "recurrent", "while"}
    found = {name for is_pir, name in TABLE if is_pir == (format == "pir") and "." not in name}
    return sorted(found | control)


def _words(words: str | Collection[str]) -> frozenset[str]:
    return frozenset(words.split() if isinstance(words, str) else words)


def _parse_form(form: str) -> tuple[list[str], list[str], list[str]]:
    """The names of the op, its operands and its outputs."""
    if not (isinstance(form, str) and (match := _FORM.fullmatch(form))):
        raise ArgumentError(f"Cannot read the op form {form!r}. Write it like 'add(X, Y) -> Out'.")
    operands, outputs = (re.findall(r"[^,\s]+", part or "") for part in match.group(2, 3))
    return match[1].split("|"), operands, outputs


def _parameter_of_slots(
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


def _pir_outputs(outputs: list[str], results: list[str]) -> tuple[str | None, ...]:
    places = {slot.rstrip("*"): str(index) for index, slot in enumerate(outputs)}
    return tuple(map(places.get, results))


def _is_scalar(parameter: inspect.Parameter) -> bool:
    kind = parameter.annotation
    if kind is parameter.empty:
        return isinstance(parameter.default, int | float)
    if isinstance(kind, str):
        return kind.removesuffix(" | None") in ("int", "float", "bool")
    union = typing.get_origin(kind) in (typing.Union, type(int | None))
    return {*(typing.get_args(kind) if union else [kind])} <= {int, float, bool, type(None)}
