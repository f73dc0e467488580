"""The CEL conditions of rules: compiled when the policy loads, and run on each call that the rule covers."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache
from typing import Any

from msgspec import Struct

from sidecar.policy import comparisons, locations
from sidecar.policy.arguments import ConditionError, Excerpt
from sidecar.policy.syntax import Reads, Syntax
from sidecar.protocol.text import printable

MAX_SOURCE_CHARS = 8192

# Each function of two strings answers true or false, and comes with a first argument to try the second against.
_TESTS: dict[str, tuple[Callable[[str, str], bool], str]] = {
    "pathUnder": (locations.path_under, "/"),
    "urlUnder": (locations.url_under, "https://example.com"),
    "urlInDomain": (locations.url_in_domain, "https://example.com"),
}
_PARTS: dict[str, Callable[[str], str]] = {"pathName": locations.path_name, "urlHost": locations.url_host}
_KNOWN = "The variables are `tool`, `server`, `args`, `agent`, `claims` and `session.tools`."

# The library's messages can quote arguments, so only how they start is used.
_FAILURES = {
    "No matching overloads": "A value is null, or of another type than it expects.",
    "Applying SELECT": "It reads a key of a value that is not an object.",
    "Key not found": "It reads a key that is missing.",
    "Index error": "It reads past the end of a list.",
    "Iteration budget": "Its loops would take 10,000 steps or more.",
    "invalid regular expression": "A regular expression is not valid.",
    "cannot convert": "A value cannot be converted to the type that it asks for.",
    "divide by zero": "It divides by zero.",
    "integer overflow": "An integer overflows.",
}


class InvalidCondition(ValueError):
    """The text is for the operator, and follows the condition's place in the settings."""


class Inputs(Struct, frozen=True):
    """What conditions see. Whatever is None is not known, and a condition that uses it fails."""

    tool: str
    server: str
    agent: str | None = None
    """None is no agent, which conditions see as the empty string."""
    args: Mapping[str, Any] | None = None
    claims: Mapping[str, Any] | None = None
    session: Sequence[str] | None = None
    """The tools called so far."""


class Condition:
    def __init__(self, source: str) -> None:
        """Raises InvalidCondition."""
        if len(source) > MAX_SOURCE_CHARS:
            raise InvalidCondition(f"this is longer than {MAX_SOURCE_CHARS} characters. Split the rule.")
        try:
            compiled = _environment().compile(source)
            self._syntax = Syntax(tree := compiled.serialize())
            self._program = _environment().deserialize(comparisons.guarded(tree))
        except RecursionError:
            raise InvalidCondition("this is nested too deeply. Split the rule.") from None
        except RuntimeError as error:
            raise InvalidCondition(_compile_problem(str(error))) from None
        if (kind := compiled.return_type().name()) not in ("BOOL", "DYN"):
            raise InvalidCondition(f"this gives {kind.lower()}, not true or false. Compare it with something.")
        for function, constant in self._syntax.constants:
            _check_constant(function, constant)
        # The other identifiers name types, as in `type(args.to) == list`.
        self._reads = [
            (name, variable, reads)
            for name, reads in self._syntax.variables.items()
            if (variable := name.partition(".")[0]) in Inputs.__struct_fields__
        ]
        self.uses = frozenset(variable for _, variable, _ in self._reads)
        """The names of the fields of `Inputs` that it needs."""

    def sees(self, arguments: Set[str]) -> bool:
        """Whether it can see more of one of these than that it is there."""
        args = self._syntax.variables.get("args", Reads())
        return args.whole or any(name in arguments and reads != Reads() for name, reads in args.fields.items())

    def holds(self, inputs: Inputs) -> bool:
        """Raises ConditionError if there is no answer. `check_argument_keys` must have passed."""
        data: dict[str, Any] = {}
        for name, variable, reads in self._reads:
            value = getattr(inputs, variable)
            if variable in ("tool", "server", "agent"):
                data[name] = value or ""
            elif value is None:
                raise ConditionError(f"It reads `{variable}`, which this call came without.")
            elif variable == "session":
                data[name] = list(value)
            else:
                data[name] = Excerpt(name, self._syntax.spellings if name == "args" else None).of(value, reads)
        try:
            result = self._program.eval(data=data)
            answer = result.value()
        except Exception as error:
            raise ConditionError(self._failure(str(error))) from None
        if type(answer) is bool:
            return answer
        if result.type().name() == "ERROR":
            raise ConditionError(self._failure(answer))
        raise ConditionError("It gives neither true nor false.")

    def _failure(self, message: str) -> str:
        detail = message.partition(": ")[2]
        if unclear := re.match(r"Unclear: (.*)", detail):
            return unclear[1]
        key = re.fullmatch(r'Key not found in map : "(.*)"', detail)
        if key and key[1] in self._syntax.names:
            return f"It reads the key `{key[1]}`, which is missing."
        return next((text for start, text in _FAILURES.items() if detail.startswith(start)), "It cannot be evaluated.")


@cache
def _environment() -> Any:
    from cel_expr_python import cel  # type: ignore[import-untyped]
    from cel_expr_python.ext import ext_strings  # type: ignore[import-untyped]

    def declare(
        name: str, result: cel.Type, operands: list[cel.Type], function: Callable[..., Any]
    ) -> cel.FunctionDecl:
        def call(*values: Any) -> Any:
            try:
                return function(*values)
            except (locations.Unclear, ConditionError) as error:
                # Only an exception's text passes through the library, so this marks the text as safe to show.
                raise ValueError(f"Unclear: {error}") from None

        return cel.FunctionDecl(name, [cel.Overload(name, result, operands, impl=call)])

    string = cel.Type.STRING
    mapping = cel.Type.Map(string, cel.Type.DYN)
    names = dict.fromkeys(("tool", "server", "agent"), string)
    return cel.NewEnv(
        # With its dotted name, a misspelt field of `session` is caught when the condition is compiled.
        variables=names | {"args": mapping, "claims": mapping, "session.tools": cel.Type.List(string)},
        extensions=[ext_strings.ExtStrings()],
        functions=[declare(name, cel.Type.BOOL, [string, string], test) for name, (test, _) in _TESTS.items()]
        + [declare(name, string, [string], part) for name, part in _PARTS.items()]
        + [declare(comparisons.FITS, cel.Type.BOOL, [cel.Type.LIST, string, string], comparisons.fits)],
    )


def _compile_problem(message: str) -> str:
    found = re.search(r"<input>:(\d+):(\d+): (.*)", message)
    if not found:
        return f"this is not valid CEL: {printable(message[:200])}"
    place = f"at column {found[2]}" if found[1] == "1" else f"at line {found[1]}, column {found[2]}"
    if unknown := re.match(r"undeclared reference to '(.*?)'", found[3]):
        return f"`{unknown[1]}`, {place}, is no variable or function. {_KNOWN} Text goes in quotes."
    return f"this is not valid CEL, {place}: {printable(found[3][:200])}."


def _check_constant(function: str, constant: str) -> None:
    """Refuse now what would fail on every call."""
    if function in _TESTS:
        test, sample = _TESTS[function]
        try:
            test(sample, constant)
        except locations.Unclear as error:
            raise InvalidCondition(f"`{function}` cannot take `{printable(constant)}`. {error}") from None
    elif function == "matches":
        trial = _environment().compile("''.matches(tool)").eval(data={"tool": constant})
        if type(trial.value()) is not bool:
            raise InvalidCondition(f"`{printable(constant)}` is not a regular expression in RE2's syntax.")
