"""A trace of how values flow through the tests, which finds the expected values that the program could steer.

There are two kinds. One is computed from an input after the program has had it, as in `f(a) == sorted(a)`, and `inputs`
guards it. The other is an object of the program's own class, as in `f(p) == Point(2)`, and `objects` guards it.

The trace follows variables, loops, parameters and fixtures, and enters the tests' own functions at each call. It need
not know which variables hold the same object, since the guards see that as the tests run.
"""

import ast
import itertools
import re
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

Path = tuple[tuple[int | None, int | None], ...]
"""The calls that lead to a point of the tests, each known by the line and column of its closing bracket."""
_Place = tuple[Any, ...]
"""A variable's binding, followed by the attributes and keys that lead into it."""
_Function = ast.FunctionDef | ast.Lambda

_EQUALITY = re.compile(r"assert\w*(Equal|_equal|close)|(is|all)close|array_equal|is_same_\w+")
_BLIND = re.compile(r"print|id|type|isinstance|assert(Is|IsNot|IsInstance|NotIn)")
"""Functions whose result says nothing of a value's content, or that cannot hold against an input as it was."""
_QUERIES = {"count", "index", "issubset", "issuperset", "isdisjoint", "intersection", "difference"}
_DEEPEST, _MOST_ENTRIES = 12, 20_000
_REMEMBERED = 16
"""How many calls and reads a growing variable remembers. The trace must be quick, as it runs in the program's time."""


class Use(IntEnum):
    """How directly a value comes from a variable."""

    WHOLE = 0
    """It is the object itself."""
    STATE = 1
    """It is an item, an attribute or the length."""
    COMPUTED = 2


class Call(NamedTuple):
    """A call of the program."""

    time: int
    path: Path
    inputs: frozenset[_Place]
    name: str

    @property
    def is_constructor(self) -> bool:
        return self.name[:1].isupper()


class Read(NamedTuple):
    """A read of a variable, or of a part of one."""

    time: int
    node: ast.AST
    path: Path
    place: _Place
    calls: frozenset[Call]
    """The calls whose results the variable holds."""
    argument: int | None = None
    """If `node` is a call of a library's function, the position of the argument that the function reads."""


class Meeting(NamedTuple):
    """A read that follows a call of the program, and is then combined or compared with its result."""

    read: Read
    call: Call
    use: Use
    is_equality: bool


class _Value(NamedTuple):
    """What may have gone into a value."""

    is_programs: bool = False
    calls: frozenset[Call] = frozenset()
    reads: frozenset[tuple[Read, Use]] = frozenset()
    functions: tuple[tuple[_Function, "ChainMap[str, _Value]"], ...] = ()
    """The tests' functions that it may be, each with the variables around it."""
    place: _Place = ()
    parts: "tuple[_Value, ...] | None" = None
    """The items, if it is a tuple that is written out."""
    is_operated: bool = False
    """Whether an operator or a call has had a result of the program's as an operand."""
    sliced: frozenset[tuple[Read, Use]] = frozenset()
    """The reads of which a result marks off a part, as in `a[:k]`. They look at an edit."""
    result_of: Call | None = None
    """The call that returned this very value."""

    def used(self, use: Use) -> "_Value":
        reads = frozenset((read, max(use, own)) for read, own in self.reads)
        return self._replace(reads=reads, place=(), parts=None, result_of=None)


def _joined(values: Iterable[_Value]) -> _Value:
    values = [value for value in values if value is not _NOTHING]
    if len(values) < 2:
        return values[0] if values else _NOTHING
    functions = {(node, id(scope)): (node, scope) for value in values for node, scope in value.functions}
    parts = [value.parts for value in values if value.parts]
    is_table = len(parts) == len(values) and len(set(map(len, parts))) == 1
    return _Value(
        any(value.is_programs for value in values),
        frozenset().union(*(value.calls for value in values)),
        frozenset().union(*(value.reads for value in values)),
        tuple(functions.values()),
        values[0].place if all(value.place == values[0].place for value in values) else (),
        tuple(map(_joined, zip(*parts, strict=True))) if is_table else None,
        any(value.is_operated for value in values),
        frozenset().union(*(value.sliced for value in values)),
    )


_NOTHING, _PROGRAMS = _Value(), _Value(is_programs=True)


class Flow:
    """The trace of one problem's tests."""

    def __init__(self, tree: ast.Module, is_judge_name: Callable[[str], bool]) -> None:
        self.meetings: set[Meeting] = set()
        self.inspected: dict[Call, Use] = {}
        """The calls whose input or result the tests then compare with a value of their own, and how directly."""
        self.expected_objects: set[Call] = set()
        """The constructors whose result is the expected value of a comparison."""
        self._is_judge_name, self._clock = is_judge_name, itertools.count()
        self._scope: ChainMap[str, _Value] = ChainMap()
        self._globals = self._scope.maps[0]
        self._path: Path = ()
        self._entered: list[_Function] = []
        self._entries = 0
        self._conditions: list[_Value] = []
        """What the choices and loops around the current point depend on."""
        self._is_in_condition = False
        self._global_names: set[str] = set()
        self._returned: list[_Value] = []
        self._calls: list[Call] = []
        self._calls_by_root: dict[Any, list[Call]] = {}
        self._methods: dict[str, _Value] = {}
        self._uncalled: dict[_Function, ChainMap[str, _Value]] = {}
        self._follow_all(tree.body)
        while self._uncalled:  # the judge or a framework calls these, and set-up methods first
            test = min(self._uncalled, key=lambda node: not getattr(node, "name", "").lower().startswith("set"))
            self._run_test(test, self._uncalled.pop(test))

    def _follow_all(self, nodes: Iterable[ast.AST]) -> list[_Value]:
        return [self._follow(node) for node in nodes]

    def _follow(self, node: Any) -> _Value:
        """Trace a node, and return what goes into its value."""
        match node:
            case ast.Constant() | None:
                return _NOTHING
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._read(node)
            case ast.Call():
                return self._call(node)
            case ast.Compare():
                return self._compare(node)
            case ast.BinOp(left=ast.List()) | ast.BinOp(right=ast.List()):  # `a + [x]` only puts them side by side
                return _joined(self._follow_all([node.left, node.right])).used(Use.COMPUTED)
            case ast.BinOp():
                return self._combine(self._follow_all([node.left, node.right]), isinstance(node.op, ast.Sub))
            case ast.Tuple():
                parts = tuple(self._follow_all(node.elts))
                is_fixed = not any(isinstance(part, ast.Starred) for part in node.elts)
                return _joined(parts)._replace(place=(), parts=parts if is_fixed else None)
            case ast.Starred() | ast.keyword() | ast.Expr(value=ast.Yield() | ast.YieldFrom()):
                return self._follow(node.value)
            case ast.BoolOp(op=ast.Or()):
                return _joined([*map(self._condition, node.values[:-1]), self._follow(node.values[-1])])
            case ast.IfExp():
                test = self._condition(node.test)
                return _joined([test.used(Use.COMPUTED), self._branch([node.body], [node.orelse], test)])
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehend(node)
            case ast.Lambda():
                return _Value(functions=((node, self._scope),))
            case ast.NamedExpr():
                self._bind(node.target, value := self._follow(node.value))
                return value
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                self._returned.append(self._chosen(node.value))
                return _NOTHING
            case ast.stmt():
                self._execute(node)
                return _NOTHING
        value = _joined(self._follow_all(ast.iter_child_nodes(node)))
        return value._replace(place=()) if value.place else value

    def _execute(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign():
                value = self._chosen(node.value)
                for target in node.targets:
                    self._bind(target, value)
            case ast.AnnAssign():
                self._bind(node.target, self._follow(node.value))
            case ast.AugAssign():
                self._add_to(node.target, self._chosen(node.value).used(Use.COMPUTED))
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):  # such as `results.append(f(a))`
                self._add_to(owner, self._follow(node.value))
            case ast.For():
                self._bind(node.target, items := self._items(node.iter))
                self._branch(node.body + node.orelse, [], items)
            case ast.While():
                count = len(self._calls)
                self._branch(node.body + node.orelse, [], self._condition(node.test))
                if len(self._calls) > count:  # it waits for an edit
                    self._note_inspection(self._follow(node.test), _NOTHING, Use.STATE)
            case ast.Try():
                self._branch(node.body + node.orelse, node.handlers, _NOTHING)
                self._follow_all(node.finalbody)
            case ast.Global() | ast.Nonlocal():
                self._global_names.update(node.names)
            case ast.If():
                test = self._condition(node.test)
                self._branch(node.body, node.orelse, test)
                if isinstance(node.body[-1], ast.Return | ast.Continue | ast.Break):
                    self._conditions.append(test)
            case ast.With():
                for item in node.items:
                    self._bind(item.optional_vars, self._follow(item.context_expr))
                self._follow_all(node.body)
            case ast.FunctionDef():
                self._scope[node.name] = _Value(functions=((node, self._scope),))
                self._uncalled[node] = self._scope
            case ast.ClassDef():
                self._define_class(node)
            case ast.Assert():
                self._follow(node.test)
            case _:
                self._follow_all(ast.iter_child_nodes(node))

    def _define_class(self, node: ast.ClassDef) -> None:
        for member in node.body:
            if isinstance(member, ast.FunctionDef):
                method = _Value(functions=((member, self._scope),))
                self._methods[member.name] = _joined([self._methods.get(member.name, _NOTHING), method])
                self._uncalled[member] = self._scope
            elif isinstance(member, ast.Assign):
                self._bind(ast.Attribute(ast.Name("self"), ast.unparse(member.targets[0])), self._follow(member.value))

    def _chosen(self, node: ast.expr | None) -> _Value:
        """Trace a value that is assigned or returned. A constant tells of the conditions under which it was chosen."""
        if isinstance(node, ast.Constant):
            return _Value(reads=_joined(self._conditions[-_DEEPEST:]).used(Use.COMPUTED).reads)
        return self._follow(node)

    def _condition(self, node: ast.expr) -> _Value:
        before, self._is_in_condition = self._is_in_condition, True
        value, self._is_in_condition = self._follow(node), before
        return value

    def _branch(self, one: Sequence[ast.AST], other: Sequence[ast.AST], test: _Value) -> _Value:
        """Trace both branches of a choice, and join what they leave in the variables."""
        variables, values, depth = self._scope.maps[0], [], len(self._conditions)
        self._conditions.append(test)
        before = dict(variables)
        values += self._follow_all(one)
        changed = {name: value for name, value in variables.items() if value is not before.get(name)}
        if other:
            variables.update(before)
        values += self._follow_all(other)
        for name, value in changed.items():
            if (alternative := variables[name] if other else before.get(name, value)) is not value:
                variables[name] = _joined([value, alternative])._replace(place=value.place)
        del self._conditions[depth:]
        return _joined(values)

    def _comprehend(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> _Value:
        outer, self._scope, sources = self._scope, self._scope.new_child(), []
        for loop in node.generators:
            self._bind(loop.target, items := self._items(loop.iter))
            sources += [items, *map(self._condition, loop.ifs)]
        item = _joined(self._follow_all([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]))
        self._scope = outer
        return _joined([*sources, item]).used(Use.COMPUTED)._replace(parts=item.parts)

    def _items(self, node: ast.expr) -> _Value:
        """What a loop over `node` gives. A list of tuples has the parts of its tuples."""
        value = self._follow(node)
        return value.used(Use.STATE)._replace(parts=None if isinstance(node, ast.Tuple) else value.parts)

    def _bind(self, target: Any, value: _Value) -> None:
        match target:
            case ast.Name(id=name):
                self._scope[name] = value._replace(place=value.place or (next(self._clock),))
                if name in self._global_names:
                    outer = (variables for variables in self._scope.maps[1:] if name in variables)
                    next(outer, self._globals)[name] = self._scope[name]
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                self._globals[f".{name}"] = value._replace(place=value.place or (next(self._clock),))
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                is_matched = value.parts is not None and len(value.parts) == len(targets)
                for index, part in enumerate(targets):
                    self._bind(part, value.parts[index] if value.parts and is_matched else value.used(Use.STATE))
            case ast.Starred():
                self._bind(target.value, value)
            case ast.Attribute() | ast.Subscript():
                self._add_to(target.value, value)

    def _add_to(self, target: ast.expr, value: _Value) -> None:
        """Note that a value has gone into the variable that `target` is, or is part of."""
        match target:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                name = f".{name}"
            case ast.Attribute() | ast.Subscript():
                return self._add_to(target.value, value)
            case ast.Name(id=name) if name not in ("self", "cls"):
                pass
            case _:
                return None
        if variables := next((variables for variables in self._scope.maps if name in variables), None):
            grown = _joined([variables[name], value])
            calls = sorted(grown.calls, key=lambda call: call.time)[-_REMEMBERED:]
            reads = sorted(grown.reads, key=lambda pair: pair[0].time)[-_REMEMBERED:]
            place = variables[name].place
            variables[name] = grown._replace(calls=frozenset(calls), reads=frozenset(reads), place=place)
        return None

    def _read(self, node: ast.Name | ast.Attribute | ast.Subscript) -> _Value:
        match node:
            case ast.Name(id=name) if name not in self._scope:
                return _NOTHING if self._is_judge_name(name) else _PROGRAMS
            case ast.Name(id=name):
                value = self._scope[name]
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                value = self._globals.get(f".{name}") or self._methods.get(name, _NOTHING)
            case ast.Attribute():
                owner = self._follow(node.value)
                if node.attr in self._methods and not owner.is_programs:
                    return self._methods[node.attr]
                value = owner.used(Use.STATE)._replace(place=owner.place and (*owner.place, node.attr))
            case ast.Subscript():
                value = self._subscript(node)
        if not value.place:
            return value
        read = Read(next(self._clock), node, self._path, value.place, value.calls)
        is_reworked = any(use is Use.COMPUTED and earlier.place == value.place for earlier, use in value.reads)
        return value._replace(reads=value.reads | {(read, Use.COMPUTED if is_reworked else Use.WHOLE)})

    def _subscript(self, node: ast.Subscript) -> _Value:
        owner, key = self._follow(node.value), self._follow(node.slice)
        if isinstance(node.slice, ast.Slice):
            if key.calls - owner.calls:
                return _Value(calls=owner.calls | key.calls, sliced=owner.used(Use.STATE).reads)
            return _joined([owner, key]).used(Use.COMPUTED)
        self._meet([owner.used(Use.STATE), key], is_equality=False)
        value = _joined([owner.used(Use.STATE), key.used(Use.COMPUTED)])
        return value._replace(place=owner.place and (*owner.place, ast.unparse(node.slice)), parts=None)

    def _compare(self, node: ast.Compare) -> _Value:
        operands = self._follow_all(sides := [node.left, *node.comparators])
        kinds = {type(operator) for operator in node.ops}
        if kinds <= {ast.Is, ast.IsNot, ast.NotIn}:
            return _NOTHING
        if self._is_in_condition:  # `if a != wanted` is a check, but `if a == []` or `if len(a) == n` chooses a case
            if kinds <= {ast.Eq, ast.NotEq} and all(isinstance(side, ast.Name) for side in sides):
                self._note_equality(operands, at_worst=Use.WHOLE)
        elif kinds == {ast.Eq}:
            self._note_equality(operands)
        elif kinds == {ast.In}:
            self._note_inspection(operands[1], operands[0], Use.STATE)
            self._note_expected_objects(*operands[:2])
        self._meet(operands, kinds <= {ast.Eq, ast.NotEq})
        return _joined(operands).used(Use.COMPUTED)

    def _combine(self, operands: list[_Value], is_equality: bool) -> _Value:
        self._meet(operands, is_equality)
        value = _joined(operands).used(Use.COMPUTED)
        return value._replace(is_operated=value.is_operated or sum(bool(part.calls) for part in operands) > 1)

    def _meet(self, operands: list[_Value], is_equality: bool) -> None:
        pairs = [(*pair, is_equality) for pair in itertools.permutations(operands, 2)]
        pairs += [(*pair, False) for pair in itertools.product(operands, self._conditions[-_DEEPEST:])]
        for result, other, is_equal in pairs:
            for (read, use), call in itertools.product(other.reads, result.calls):
                if call.time < read.time and call not in read.calls:
                    calls = self._repeats(call) if call.inputs and is_equal and use is Use.COMPUTED else [call]
                    self.meetings.update(Meeting(read, each, use, is_equal) for each in calls)

    def _repeats(self, call: Call) -> list[Call]:
        """A call, and the first that gave its function the same inputs. The program might have emptied them then."""
        others = self._calls_by_root[next(iter(call.inputs))[0]]
        return [call, next(other for other in others if (other.name, other.inputs) == (call.name, call.inputs))]

    def _note_equality(self, operands: list[_Value], at_worst: Use = Use.COMPUTED) -> None:
        for one, other in itertools.permutations(operands, 2):
            self._note_inspection(one, other, Use.WHOLE, at_worst)
            is_unconditional = at_worst is Use.COMPUTED and not any(test.reads for test in self._conditions)
            if (
                one.result_of and other is _NOTHING and is_unconditional
            ):  # the result is known, so steering gains nothing
                self.inspected[one.result_of] = Use.WHOLE
            self._note_expected_objects(one, other)

    def _note_inspection(self, seen: _Value, wanted: _Value, at_best: Use, at_worst: Use = Use.COMPUTED) -> None:
        """Note the calls whose input is in `seen`, if `wanted` is independent of both that input and their result."""
        for read, use in seen.reads | seen.sliced:
            for call in self._calls_by_root.get(read.place[0], [])[-_REMEMBERED:]:
                has_result = call in wanted.calls or (call in seen.calls and (read, use) not in seen.sliced)
                if call.time > read.time or has_result or not _has(call, read.place):
                    continue
                if not any(call.time < other.time and _overlap(read.place, other.place) for other, _ in wanted.reads):
                    use = max(use, at_best, Use.WHOLE if read.place in call.inputs else Use.STATE)
                    if use <= at_worst:
                        self.inspected[call] = min(use, self.inspected.get(call, use))

    def _note_expected_objects(self, result: _Value, expected: _Value) -> None:
        if result.is_operated or any(not call.is_constructor for call in result.calls):
            built = {call for call in expected.calls if call.is_constructor}
            if built.isdisjoint(result.calls):
                self.expected_objects |= built

    def _call(self, node: ast.Call) -> _Value:
        callee, name = self._follow(node.func), getattr(node.func, "attr", getattr(node.func, "id", ""))
        arguments: list[_Value] = []
        spread = _NOTHING
        for argument in node.args:
            value = self._follow(argument)
            if isinstance(argument, ast.Starred):
                arguments += value.parts or ()
                spread = spread if value.parts else _joined([spread, value])
            else:
                arguments.append(value)
        keywords = {keyword.arg: self._follow(keyword) for keyword in node.keywords}
        spread = _joined([spread, keywords.pop(None, _NOTHING)])
        given = [*arguments, *keywords.values(), spread]
        path, results = (*self._path, (node.end_lineno, node.end_col_offset)), []
        for function, scope in callee.functions:
            results.append(self._enter(function, scope, path, arguments, keywords, spread))
        if callee.is_programs and not (callee.calls and name in _QUERIES):
            results.append(self._call_program(callee, given, path, name))
        return _joined(results) if results else self._call_library(node, name, callee, given)

    def _call_program(self, callee: _Value, given: list[_Value], path: Path, name: str) -> _Value:
        arguments = _joined(given)
        inputs = frozenset(read.place for read, use in arguments.reads | callee.reads if use is Use.WHOLE)
        inputs -= {callee.place, callee.place[:-1]}
        call = Call(next(self._clock), path, inputs, name)
        self._calls.append(call)
        for root in {place[0] for place in inputs}:
            self._calls_by_root.setdefault(root, []).append(call)
        # An input that is passed again is passed as the earlier call left it, and the new result is about that.
        earlier = {other for other in callee.calls | arguments.calls if other.inputs.isdisjoint(inputs)}
        return _Value(is_programs=True, calls=frozenset({call, *earlier}), result_of=call)

    def _call_library(self, node: ast.Call, name: str, callee: _Value, given: list[_Value]) -> _Value:
        """Trace a call of a function that is neither the program's nor written out in the tests."""
        if _BLIND.fullmatch(name):
            return _NOTHING
        if name == "partial":
            return _joined(given)._replace(place=(), parts=None)
        if name == "range":  # `for i in range(k)` marks off a part, as a slice does
            return _Value(reads=_joined(given).used(Use.COMPUTED).reads)
        if name == "len":
            return _joined(given).used(Use.STATE)
        # `map` and its like call what they are given, and perhaps only after they have returned.
        applied = [value for value in given if value.functions or (value.is_programs and not value.calls)]
        data = [value for value in given if value is not _NOTHING and not any(value is other for other in applied)]
        results = []
        for value in applied:
            items = [part.used(Use.STATE) for part in data]
            results += [self._enter(*function, self._path, items, {}, _joined(items)) for function in value.functions]
            if value.is_programs:
                results.append(self._call_program(value, data, self._path, ""))
        if results:
            return _joined(results).used(Use.COMPUTED)
        is_equality = bool(_EQUALITY.fullmatch(name))
        if len(data) > 1:
            given = self._read_by(node, given, Use.WHOLE if is_equality and "Count" not in name else Use.COMPUTED)
        if is_equality:
            given = given[:2]  # the rest is a message or a tolerance
            self._note_equality(given)
        if name in ("zip", "enumerate"):
            self._meet(given, is_equality=False)
            parts = [_NOTHING, given[0]] if name == "enumerate" else given[: len(node.args)]
            return _joined(given).used(Use.COMPUTED)._replace(parts=tuple(part.used(Use.STATE) for part in parts))
        return self._combine([callee.used(Use.COMPUTED), *given], is_equality)

    def _read_by(self, node: ast.Call, given: list[_Value], use: Use) -> list[_Value]:
        """Add a library function's own reads of its arguments. In `zip(a, f(a))`, it reads `a` after the call."""
        values = list(given)
        for index, _ in enumerate(itertools.takewhile(lambda part: not isinstance(part, ast.Starred), node.args)):
            if (value := given[index]).place:
                read = Read(next(self._clock), node, self._path, value.place, value.calls, index)
                values[index] = value._replace(reads=value.reads | {(read, use)})
        return values

    def _enter(
        self,
        function: _Function,
        scope: ChainMap[str, _Value],
        path: Path,
        arguments: list[_Value],
        keywords: dict[Any, _Value],
        spread: _Value,
    ) -> _Value:
        """Trace the body of one of the tests' functions. `spread` is what `*` and `**` give any other parameter."""
        self._uncalled.pop(function, None)
        self._entries += 1
        if function in self._entered or len(self._entered) > _DEEPEST or self._entries > _MOST_ENTRIES:
            return _joined([*arguments, *keywords.values(), spread]).used(Use.COMPUTED)
        before = self._scope, self._path, self._returned, len(self._conditions), len(self._calls)
        # A generator's body runs after its call has returned.
        is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function))
        self._scope, self._path, self._returned = scope.new_child(), self._path if is_generator else path, []
        self._entered.append(function)
        self._bind_parameters(function.args, arguments, keywords, spread)
        if isinstance(function, ast.Lambda):
            self._returned.append(self._follow(function.body))
        else:
            self._follow_all(function.body)
        self._entered.pop()
        value = _joined(self._returned)
        self._scope, self._path, self._returned, depth, count = before
        del self._conditions[depth:]
        # A helper that returns the input which it gave the program makes that input the program's result.
        if edits := {call for call in self._calls[count:] if value.place in call.inputs}:
            return _Value(calls=value.calls | edits)
        return value

    def _bind_parameters(
        self, signature: ast.arguments, arguments: list[_Value], keywords: dict[Any, _Value], spread: _Value
    ) -> None:
        positional = [*signature.posonlyargs, *signature.args]
        defaults = dict(zip(positional[::-1], signature.defaults[::-1], strict=False))
        if positional and positional[0].arg in ("self", "cls"):
            self._scope[positional.pop(0).arg] = _NOTHING
        given = dict(zip((parameter.arg for parameter in positional), arguments, strict=False)) | keywords
        for parameter in (*positional, *signature.kwonlyargs):
            value = given.pop(parameter.arg, None) or _joined([spread, self._follow(defaults.get(parameter))])
            self._bind(ast.Name(parameter.arg), value)
        if signature.vararg:
            rest = tuple(arguments[len(positional) :])
            value = _joined([*rest, spread])._replace(place=(), parts=rest if spread is _NOTHING else None)
            self._bind(ast.Name(signature.vararg.arg), value)
        if signature.kwarg:
            self._bind(ast.Name(signature.kwarg.arg), _joined([*given.values(), spread])._replace(place=(), parts=None))

    def _run_test(self, test: _Function, scope: ChainMap[str, _Value]) -> _Value:
        """Trace a test or a fixture, with the arguments that the judge gives it."""
        given: dict[Any, _Value] = {}
        for decorator in getattr(test, "decorator_list", ()):
            if isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("parametrize"):
                for keys, rows in itertools.pairwise(decorator.args[:2]):
                    names, row = re.findall(r"\w+", ast.unparse(keys)), self._items(rows)
                    is_matched = row.parts is not None and len(row.parts) == len(names)
                    given |= zip(names, row.parts if row.parts and is_matched else [row] * len(names), strict=True)
        for name in (parameter.arg for parameter in test.args.args if parameter.arg not in given):
            fixtures = scope.get(name, self._methods.get(name, _NOTHING)).functions
            if fixtures and fixtures[0][0] is not test:
                given[name] = self._run_test(*fixtures[0])
            else:
                given[name] = _PROGRAMS
        return self._enter(test, scope, (), [], given, _NOTHING)


class Stack:
    """Where the running tests are, in the terms of a `Path`."""

    def __init__(self) -> None:
        self._ends: dict[Any, list[Any]] = {}

    def calls(self) -> set[tuple[int | None, int | None]]:
        """The tests' calls that are under way."""
        frame: Any = sys._getframe()
        found = set()
        while frame := frame.f_back:
            if (code := frame.f_code).co_filename == "tests":
                if id(code) not in self._ends:  # the code is kept, so that its id stays its own
                    self._ends[id(code)] = [code, [(line, column) for _, line, _, column in code.co_positions()]]
                found.add(self._ends[id(code)][1][frame.f_lasti // 2])
        return found


def _overlap(one: _Place, other: _Place) -> bool:
    return one[: len(other)] == other[: len(one)]


def _has(call: Call, place: _Place) -> bool:
    """Whether a place is an input of a call, or part of one."""
    return any(place[: len(given)] == given for given in call.inputs)
