"""Control flow. A command maps a `State` to an `Outcome`, and the branches of an open condition are joined.

`exit`, `return`, `break` and `continue` give no outcome. Each leaves a `Jump` for the construct that it ends.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from eeplan.deployment._gaps import UNKNOWN, Gap, gaps
from eeplan.deployment._launch import Place, side_named_in
from eeplan.deployment._shell import _tree as tree
from eeplan.deployment._shell._conditions import Tester
from eeplan.deployment._shell._outside import Files, Outside, too_far
from eeplan.deployment._shell._state import Defined, Outcome, State, join
from eeplan.deployment._shell._tree import Body, Node, plain
from eeplan.deployment._shell._words import MAX_TURNS, Words

_MAX_DEPTH = 64
_CAREFUL_PASSES = 3
# Before `&&`, in a chain that nothing tests, these are taken to succeed.
_PREPARES = ("cd", "pushd", "mkdir", "rm", "sleep", "source", ".", "ulimit", "chmod", "pip", "uv", "conda", "apt-get")


class Jump(NamedTuple):
    """`loops` is how many a `break` or a `continue` has yet to leave."""

    kind: str
    outcome: Outcome
    loops: int = 1


class _LoopTurn(NamedTuple):
    """The states in which a loop goes on, and in which it ends."""

    again: State | None
    done: State | None


class ControlFlow(abc.ABC):
    """`hint` is the side that the last comment named. While a loop's turn `is_dry_run`, no launch counts."""

    def __init__(self, file: str, place: Place, outside: Outside, files: Files) -> None:
        self.file = file
        self.place = place
        self.outside = outside
        self.files = files
        self.jumps: list[Jump] = []
        self.hint = ""
        self.comment = ""
        self.is_dry_run = False
        self.loops = 0
        self.defined: list[Defined] = []
        self._depth = 0

    @abc.abstractmethod
    def simple(self, command: tree.Simple, state: State) -> Outcome: ...

    def words(self, state: State) -> Words:
        return Words(state, self.outside, self.files, lambda body, state: self.in_child(state, body))

    @contextlib.contextmanager
    def setting(self, **values: object) -> Iterator[None]:
        """Gives some of this object's attributes other values for a while."""
        old = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(old)

    def caught(self, walk: Callable[[], Outcome], kind: str) -> Outcome:
        """The outcome of `walk`, where it ends by itself or by a jump of `kind`."""
        first = len(self.jumps)
        outcome = walk()
        jumps = self._take_jumps(first)
        self.jumps += [jump for jump in jumps if jump.kind != kind]
        return Outcome.any_of([outcome, *(jump.outcome for jump in jumps if jump.kind == kind)])

    def _take_jumps(self, first: int) -> list[Jump]:
        jumps = self.jumps[first:]
        del self.jumps[first:]
        return jumps

    def in_child(self, state: State, body: Body, inside: State | None = None) -> Outcome:
        """In another process, which starts as `inside` and leaves nothing behind but its launches."""
        with self.setting(jumps=[], loops=0):
            outcome = Outcome.any_of([self.body(body, inside or state), *(jump.outcome for jump in self.jumps)])
        if outcome.state is None:  # It never ends, which matters only to a script that waits for it.
            return Outcome.of(state, None)
        return outcome.changed(lambda end: state._replace(started=end.started, doubt=end.doubt))

    def body(self, body: Body, state: State | None, *, is_tested: bool = False) -> Outcome:
        outcome = Outcome(state)
        for node in body:
            if isinstance(node, tree.Comment):
                self.note(node.text)
            elif (state := outcome.state) is None:
                break
            else:
                outcome = self._chain(node, state, is_tested) if isinstance(node, tree.Chain) else self.run(node, state)
        return outcome

    def note(self, comment: str) -> None:
        self.hint = side_named_in(comment) or self.hint
        self.comment = comment or self.comment

    def run(self, node: Node, state: State) -> Outcome:
        self.files.spend(20)
        if self._depth > _MAX_DEPTH:
            raise too_far()
        with self.setting(_depth=self._depth + 1):
            return self._run(node, state)

    def _run(self, node: Node, state: State) -> Outcome:
        match node:
            case tree.Simple():
                return self.simple(node, state)
            case tree.Braces(body):
                return self.body(body, state)
            case tree.Subshell():
                return self._subshell(node, state)
            case tree.Pipeline():
                return self._pipeline(node, state)
            case tree.Not(command):
                success, failure = self.run(command, state)
                return Outcome(failure, success)
            case tree.Test() | tree.Calculation():
                return self._test(node, state)
            case tree.Function(name):
                self.defined.append(Defined(self.file, node))
                return Outcome(state._replace(functions={**state.functions, name: (self.defined[-1],)}))
            case tree.If():
                return self._if(node, state)
            case tree.Case():
                return self._case(node, state)
            case tree.For():
                return self._for(node, state)
            case tree.While():
                return self._while(node, state)
            case _:
                return self.body((node,), state, is_tested=True)

    def _subshell(self, node: tree.Subshell, state: State) -> Outcome:
        if not node.is_background:
            return self.in_child(state, node.body)
        with self.setting(place=self.place._replace(is_background=True)):
            return Outcome(self.in_child(state, node.body).state)

    def _pipeline(self, node: tree.Pipeline, state: State) -> Outcome:
        for command in node.commands:
            state = self.in_child(state, (command,)).state or state
        return Outcome.of(state, None)

    def _test(self, node: tree.Test | tree.Calculation, state: State) -> Outcome:
        """`[[ ]]` or `(( ))`."""
        words = self.words(state)
        if isinstance(node, tree.Test):
            conditions = Tester(words)
            answer = conditions.keyword(node.tokens)
            return Outcome.of(words.state, answer, conditions.doubt)
        number = words.number(node.expression)
        return Outcome.of(words.state, None if UNKNOWN in number else number != "0", *gaps(number))

    def _chain(self, chain: tree.Chain, state: State, is_tested: bool) -> Outcome:
        expects_success = not is_tested and all(operator == "&&" for operator, _ in chain.rest)
        outcome = Outcome(state)
        for operator, node in (("&&", chain.first), *chain.rest):
            entry = outcome.success if operator == "&&" else outcome.failure
            past = Outcome(failure=outcome.failure) if operator == "&&" else Outcome(success=outcome.success)
            ran = Outcome() if entry is None else self.run(node, entry)
            if expects_success and _prepares(node):
                ran = Outcome(ran.state)
            outcome = Outcome.any_of([past, ran])
        return outcome

    def _if(self, node: tree.If, state: State | None) -> Outcome:
        outcomes = []
        for condition, body in node.clauses:
            taken, state = self.body(condition, state, is_tested=True)
            outcomes.append(self._branch(body, taken))
        return Outcome.any_of([*outcomes, self._branch(node.otherwise, state)])

    def _branch(self, body: Body, state: State | None) -> Outcome:
        """What is joined after it is in doubt because of this branch's condition, not of one inside it."""
        if state is None:
            return Outcome()
        return self.body(body, state).changed(lambda end: end._replace(doubt=state.doubt))

    def _case(self, node: tree.Case, state: State) -> Outcome:
        words = self.words(state)
        subject = words.text(node.subject)
        unmatched: State | None = words.state
        falling = None
        outcomes = []
        for arm in node.arms:
            matched = None
            if unmatched is not None:
                words = self.words(unmatched)
                conditions = Tester(words)
                answers = [conditions.matches(subject, words.pattern(pattern)) for pattern in arm.patterns]
                answer = None if None in answers and not any(answers) else any(answers)
                matched, unmatched = Outcome.of(words.state, answer, conditions.doubt or unmatched.doubt)
            outcome = self._branch(arm.body, join(matched, falling))
            falling = outcome.state if arm.end == ";&" else None
            if arm.end == ";;&":
                unmatched = join(unmatched, outcome.state)
            if arm.end == ";;" or arm is node.arms[-1]:
                outcomes.append(outcome)
        return Outcome.any_of([*outcomes, Outcome(unmatched)])

    def _turn(self, walk: Callable[[], _LoopTurn]) -> _LoopTurn:
        """Adds the `break`s and `continue`s of one turn to the states that `walk` ends in."""
        first = len(self.jumps)
        with self.setting(loops=self.loops + 1):
            again, done = walk()
        jumps = self._take_jumps(first)
        for jump in jumps:
            if jump.kind not in ("break", "continue"):
                self.jumps.append(jump)
            elif jump.loops > 1:
                self.jumps.append(jump._replace(loops=jump.loops - 1))
            elif jump.kind == "break":
                done = join(done, jump.outcome.state)
            else:
                again = join(again, jump.outcome.state)
        return _LoopTurn(again, done)

    def _for(self, node: tree.For, state: State) -> Outcome:
        words = self.words(state)
        items = [item for word in node.words for item in words.arguments(word, as_list=True)]
        hint = self.hint

        def turn(state: State, item: str) -> _LoopTurn:
            self.hint = hint
            return self._turn(lambda: _LoopTurn(self.body(node.body, state.assign(node.name, [item])).state, None))

        many = [gap for gap in gaps("".join(items)) if gap.is_many]
        if many or len(items) > MAX_TURNS:
            variable = next((gap.variable for gap in many if gap.variable), node.name)
            item = Gap(f"${node.name} (from {many[0].label})" if many else f"${node.name}", variable).mark
            start = words.state._replace(doubt=next(iter(many), None))
            return _any_status(self._any_turns(start, lambda state: _may_end(state, turn(state, item))))
        again: State | None = words.state
        done = None
        for item in items:
            if again is not None:
                again, ended = turn(again, item)
                done = join(done, ended)
        return _any_status(join(done, again))

    def _while(self, node: tree.While, state: State) -> Outcome:
        hint = self.hint

        def walk(state: State) -> _LoopTurn:
            self.hint = hint
            taken, done = self.body(node.condition, state, is_tested=True)
            return _LoopTurn(self._branch(node.body, taken).state, done)

        def turn(state: State) -> _LoopTurn:
            again, done = self._turn(lambda: walk(state))
            return _LoopTurn(self.body(node.step, again).state, done)

        def is_settled(state: State) -> bool:
            """Whether the condition has only one outcome."""
            with self.setting(is_dry_run=True, jumps=[]):
                return None in self.body(node.condition, state, is_tested=True)

        done = None
        for _ in range(MAX_TURNS):
            if not is_settled(state):
                break
            again, ended = turn(state)
            done = join(done, ended)
            if again is None or again.variables == state.variables:
                return _any_status(done)
            state = again
            if done is not None:
                break
        return _any_status(join(done, self._any_turns(state, turn)))

    def _any_turns(self, state: State, turn: Callable[[State], _LoopTurn]) -> State | None:
        """Widens `state` until it holds before every turn, however many there are, and then walks one."""
        passes = 0
        forgotten: set[str] = set()
        while True:
            with self.setting(is_dry_run=True, jumps=[]):
                wider = join(state, turn(state).again) or state
            changed = _changed(state, wider) - forgotten
            if not changed:
                return turn(state._replace(started=wider.started, functions=wider.functions)).done
            passes += 1
            if passes > _CAREFUL_PASSES:
                wider = wider.forget(sorted(changed), "set in a loop")
                forgotten |= changed
            state = wider


def _prepares(node: Node) -> bool:
    return isinstance(node, tree.Simple) and any(plain(word) in _PREPARES for word in node.words[:1])


def _changed(before: State, after: State) -> set[str]:
    return {name for name in after.variables if before.get(name) != after.get(name)}


def _may_end(state: State, turn: _LoopTurn) -> _LoopTurn:
    return _LoopTurn(turn.again, join(state, turn.done))


def _any_status(state: State | None) -> Outcome:
    return Outcome(state, state)
