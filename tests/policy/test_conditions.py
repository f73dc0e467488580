import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.policy import conditions
from sidecar.policy.arguments import AmbiguousKeys, ConditionError, check_argument_keys
from sidecar.policy.conditions import Condition, Inputs, InvalidCondition

SECRET = "hunter2"


def holds(source, args):
    """Also checks that the answer or the error stays, if what the condition does not see is null as in a large call."""

    def answer(args):
        return condition.holds(Inputs("send", "mail", None, args, {"groups": ["ops"], "Tier": 1}, ("query",)))

    check_argument_keys(args)
    condition = Condition(source)
    seen = {name: value if condition.sees({name}) else None for name, value in args.items()}
    try:
        whole = answer(args)
    except ConditionError as error:
        with pytest.raises(type(error)):
            answer(seen)
        raise
    try:
        assert answer(seen) is whole
    except ConditionError as error:
        pytest.fail(f"Only the large call fails: {error}")
    return whole


@pytest.mark.parametrize(
    ("source", "args"),
    [
        ("tool == 'send' && server == 'mail' && agent == '' && 'query' in session.tools", {}),
        ("'ops' in claims.groups && !has(claims.tier)", {}),
        ("args.force", {"force": True}),
        ("args.n > 100 && args.m < 1.5 && args.k == 100 && args.k in [100]", {"n": 100.5, "m": 1, "k": 100.0}),
        ("args.n > 100 && args.m < -100 && args.k > 100", {"n": 10**30, "m": -(2**63) - 1, "k": 2**63}),
        ("args.n == 9007199254740993 && args.n != 9007199254740992", {"n": 2**53 + 1}),
        ("has(args.a) && args.a == null && !has(args.b)", {"a": None}),
        ("args['x-y'].lowerAscii().split('/')[1] == 'b'", {"x-y": "A/B"}),
        ("args.a == 'x' && has(args.b) && size(args.c) == 1", {"a": "x", "b": "\0", "c": ["\0"], "d": 10**400}),
        ("args.files.all(f, f.path == 'a')", {"files": [{"path": "a", "content": "\0"}]}),
        ("['a', 'b'].all(k, !(k in args) || args[k] == 1)", {"a": 1, "content": "\0"}),
        ("args.a == 1 && !has(args.b)", {"a": 1, "c": {"B": 1}, "rows": [0] * 200_000}),
        ("args.a.exists(args, args == 1 && .args.b == 2)", {"a": [1], "b": 2}),
        ("args.a.filter(x, true).exists(x, x.type == 'Type')", {"a": [{"type": "Type"}]}),
        ("args.a == 1 || true", {}),
        ("type(args.a) == list && type(args.b) == null_type", {"a": [], "b": None}),
    ],
)
def test_condition_holds(source, args):
    assert holds(source, args) is True
    assert holds(f"!({source})", args) is False


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("arg.a == 1", "`arg.a`, at column 4, is no variable"),
        ("tool == send", "Text goes in quotes"),
        ("true &&\n inside(tool)", "`inside`, at line 2"),
        ("'a' in session.tool", "`session.tool`"),
        ("tool", "gives string"),
        ("tool == 1", "no matching overload"),
        ("args.a = 1", "at column 8"),
        ("", "not valid CEL"),
        ("tool.matches('(')", "not a regular expression"),
        ("pathUnder(args.a, 'notes')", "not absolute"),
        ("['https://a.com', 'b.com'].exists(u, urlUnder(args.a, u))", "cannot take `b.com`"),
        ("urlInDomain(args.a, '*.a.com')", "plain name"),
        ("(" * 2000 + "true" + ")" * 2000, "not valid CEL"),
        ("true" + " " * 9000, "longer than"),
    ],
    ids=lambda text: text[:30],
)
def test_mistake_is_found_when_compiling(source, message):
    with pytest.raises(InvalidCondition, match=re.escape(message)):
        Condition(source)


@pytest.mark.parametrize(
    ("source", "value", "message"),
    [
        ("args.b == 1", SECRET, "the key `b`, which is missing"),
        ("args[args.a] == 1", SECRET, "a key that is missing"),
        ("args[args.a] == 1", f"x: Unclear: {SECRET}", "a key that is missing"),
        ("args.a > 1", SECRET, "another type"),
        ("args.a == true", SECRET, "It compares a string in `args.a` with a boolean."),
        ("args.a.exists(k, args.a[k] in [1, true])", {SECRET: SECRET}, "in `args` with a boolean or a number."),
        ("args.a > 1", None, "null"),
        ("pathUnder(args.a, '/srv')", [SECRET], "another type"),
        ("has(args.a.b)", SECRET, "not an object"),
        ("args.a", SECRET, "neither true nor false"),
        ("args.a", [True], "neither true nor false"),
        ("int(args.a) == 1", SECRET, "cannot be converted"),
        ("tool.matches(args.a)", SECRET + "(", "regular expression"),
        ("timestamp(args.a) > timestamp(0)", SECRET, "cannot be evaluated"),
        ("args.a[1] == 1", [SECRET], "past the end"),
        ("args.a + 1 > 0", 2**63 - 1, "overflows"),
        ("1 / args.a > 0", 0, "by zero"),
        ("args.a > 1", 10**400, "too large"),
        ("args.a.contains('drop')", SECRET + "\0drop", "NUL"),
        ("args.a.exists(k, k.contains('drop'))", {SECRET + "\0drop": 1}, "NUL"),
        ("'x' in args.a", ["x\0" + SECRET], "NUL"),
        ("args.a.exists(x, x == 1)", [0] * 10_001, "10,000 steps"),
        ("1 in args.a", [0] * 100_001, "100,000 values"),
        ("!pathUnder(args.a, '/srv')", f"/srv/../{SECRET}", "A path holds `..`"),
        ("urlHost(args.a) == 'a.com'", f"https://{SECRET}@a.com", "user name"),
        ("urlHost(args.a) == 'a.com'", f"https://[{SECRET}]", "plain name"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_failure_says_why_and_quotes_no_argument(source, value, message):
    with pytest.raises(ConditionError, match=re.escape(message)) as caught:
        holds(source, {"a": value})
    assert SECRET not in str(caught.value)
    assert len(str(caught.value)) < 120


@pytest.mark.parametrize(
    ("source", "equal", "unequal", "mistyped"),
    [
        ("args.a == true", [True], [False, None], ["true", 1, [True], {}]),
        ("7 == args['a']", [7, 7.0], [8.5, 10**30, None], ["7", True, [7]]),
        ("!(args.a != '7')", ["7"], ["8"], [7, ["7"]]),
        ("args.a in ['7', null]", ["7", None], ["8"], [7]),
        ("args.a in {'7': 1}", ["7"], ["8"], [7]),
        ("args.a == tool", ["send"], ["8"], [["send"]]),
        ("args.a in session.tools", ["query"], ["8"], [["query"]]),
        ("7 in args.a", [[7]], [[], [8, None]], [["7"], {"7": 1}]),
        ("'7' in args.a", [["7"], {"7": 1}], [["8"], {}], [[7], [["7"]]]),
        ("7 in [args.a, 1]", [7], [8], ["7"]),
        ("args.a == [7]", [[7.0]], [[]], [7, ["7"]]),
        ("args.a == {'b': true}", [{"b": True}], [{"c": 1}], [{"b": 1}, "b"]),
        ("args.a[0] == 7", [[7, "x"]], [[8, "x"]], [["7"]]),
        ("args.a.exists(x, x.b == 7)", [[{"b": 7}]], [[{"b": 8}]], [[{"b": 8}, {"b": "7"}]]),
        ("args.a.map(x, x).all(y, y in [7])", [[7]], [[8]], [["7"]]),
        ("args.exists(k, args[k] == 7)", [7], [8], ["7"]),
        ("(has(args.a) ? args.a : 0) == 7", [7], [8], ["7"]),
        ("[7, '7'].exists(x, args.a == x)", [7, "7"], [8, "8"], [True]),
        ("args.a in [7, '7']", [7, "7"], [8, "8"], [[7]]),
        ("args.a == 7 || tool == 'x' || args.a == '7'", [7, "7"], [8, "8"], [True]),
        ("!(args.a != 7 && !(args.a == '7'))", [7, "7"], [8, "8"], [True]),
        ("tool == 'send' && args.a == 7 || tool == 'x' && args.a == '7'", [7], [8], ["7"]),
        ("type(args.a) == list ? '7' in args.a : args.a == '7'", ["7", ["7"]], ["8", ["8"]], [7, [7]]),
        ("type(args.a) == string && args.a == '7'", ["7"], ["8", 7, ["7"]], []),
        ("args.a == null", [None], [7, "7", []], []),
        ("claims.Tier == '1' || claims.groups.exists(args, args == 1) || args.a == 7", [7], [8], ["7"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_argument_of_another_type_is_not_just_unequal(source, equal, unequal, mistyped):
    assert all(holds(source, {"a": value}) for value in equal)
    assert not any(holds(source, {"a": value}) for value in unequal)
    for value in mistyped:
        with pytest.raises(ConditionError, match="It compares"):
            holds(source, {"a": value})


def test_condition_says_what_it_uses_and_fails_without_it():
    assert Condition("tool == 'args' && [1].all(claims, claims > 0) // session").uses == {"tool"}
    for source, variable in [
        ("has(args.a)", "args"),
        ("size(claims) > 0", "claims"),
        ("'a' in session.tools", "session"),
    ]:
        assert Condition(source).uses == {variable}
        with pytest.raises(ConditionError, match="came without"):
            Condition(source).holds(Inputs("send", "mail"))


@pytest.mark.parametrize("twin", ["Task", "ta\u017fk", "tas\u212a", "task\0x"])
def test_keys_that_fold_alike_are_refused_at_any_depth(twin):
    check_argument_keys({"task": {twin: 1}, "rows": [{"task": 1}, {twin: 1}]})
    for arguments in ({"task": 1, twin: 2}, {"a": [[{"b": 1, "c": {"task": 1, twin: 2}}]]}):
        with pytest.raises(AmbiguousKeys):
            check_argument_keys(arguments)


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("has(args.branch) && args.branch == 'main'", lambda inner: inner),
        ("'branch' in args", lambda inner: inner),
        ("['ref', 'branch'].exists(k, k in args)", lambda inner: inner),
        ("args.exists(k, k == 'branch')", lambda inner: inner),
        ("args == {'branch': 'main'}", lambda inner: inner),
        ("has(args.to.branch)", lambda inner: {"to": inner}),
        ("has(args.to[0].branch)", lambda inner: {"to": [inner]}),
        ("args.to.exists(x, has(x.branch))", lambda inner: {"to": [inner]}),
        ("args.to.map(x, x).exists(x, has(x.branch))", lambda inner: {"to": [inner]}),
        ("has((true ? args.to : {}).branch) && tool != 'Branch'", lambda inner: {"to": inner}),
        ("'branch' in args.to[0] && tool != 'Branch'", lambda inner: {"to": [inner]}),
    ],
)
def test_lone_key_in_another_case_is_refused(source, shape):
    assert holds(source, shape({"branch": "main"}))
    for key in ("Branch", "branch\0"):
        with pytest.raises(ConditionError, match=r"another spelling of `branch`|NUL"):
            holds(source, shape({key: "main"}))


PLACES = st.sampled_from(["args", "args.a", "args['b']", "args.a.b", "args.a[0]", "args[args.b]", "[args.a][0]"])
FORMS = [
    *("has(@.a)", "'a' in @", "args.b in @", "size(@) == 1", "@.size() > 1", "@ == args.b", "@ == {'a': 1}", "@ == 1"),
    *("@.exists(x, x == 'a')", "@.all(x, has(x.a))", "@.exists(x, x.b == 1)", "@.exists(x, @[x] == 1)", "@ == null"),
    *("@.filter(x, x != 1) == ['a']", "['a', 'b'].exists(k, @[k] == 1)", "type(@) == list", "{'k': @}.k.a == 1.0"),
]
TERMS = st.builds(lambda form, place: form.replace("@", place), st.sampled_from(FORMS), PLACES)
VALUES = st.recursive(
    st.sampled_from([1, "a", "b", None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=5,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(TERMS, TERMS, VALUES, VALUES)
def test_leaving_out_what_is_not_read_changes_no_answer(first, second, a, b):
    args = {"a": a, "b": b, "c": 1}
    for source in (first, f"{first} || {second}", f"{first} && {second}"):
        try:
            answer = holds(source, args)
        except InvalidCondition:
            continue
        except ConditionError:
            answer = None
        full = Condition(source)._program.eval(data={"args": args}).value()
        assert answer is (full if type(full) is bool else None)
        # The type checks can take an answer away, but never give another.
        assert answer is None or answer is conditions._environment().compile(source).eval(data={"args": args}).value()


def test_documented_conditions_compile():
    page = (Path(__file__).parents[2] / "docs/conditions.md").read_text()
    examples = re.findall(r"^[^/\n].*", "".join(re.findall(r"```cel\n(.*?)```", page, re.DOTALL)), re.MULTILINE)
    assert len(examples) > 5
    assert all(Condition(example).uses for example in examples)
