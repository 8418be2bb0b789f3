"""The nodes of a parsed script."""

from typing import TypeAlias

import attrs


@attrs.frozen
class Text:
    text: str
    is_quoted: bool


@attrs.frozen
class Parameter:
    """`${PREFIX NAME[INDEX] OPERATOR OPERAND}`, or just `$NAME`."""

    source: str
    is_quoted: bool
    name: str
    prefix: str = ""
    index: "Word | None" = None
    operator: str = ""
    operand: "Word" = ()


@attrs.frozen
class Arithmetic:
    source: str
    is_quoted: bool
    expression: "Word"


@attrs.frozen
class Substitution:
    """`$(BODY)`, and its other spellings."""

    source: str
    is_quoted: bool
    body: "Body"


Word: TypeAlias = tuple[Text | Parameter | Arithmetic | Substitution, ...]
ALL_ARGUMENTS: Word = (Parameter('"$@"', True, "@"),)


@attrs.frozen
class VariableAssignment:
    """`NAME[INDEX]+=VALUE`, or with `elements`, an array."""

    name: str
    index: Word | None
    appends: bool
    value: Word
    elements: tuple[Word, ...] | None = None


@attrs.define
class Input:
    """A here-document or here-string. A document's text follows its command's line, so it is filled in later."""

    text: Word = ()
    line: int = 0


@attrs.frozen
class Simple:
    """`output` is the file that it writes. `odd` is an unquoted typographic character."""

    line: int
    words: tuple[Word | VariableAssignment, ...]
    input: Input | None = None
    output: Word = ()
    comment: str = ""
    odd: str = ""


@attrs.frozen
class Comment:
    text: str


@attrs.frozen
class Test:
    """`[[ TOKENS ]]`"""

    tokens: tuple[Word, ...]


@attrs.frozen
class Calculation:
    """`(( EXPRESSION ))`"""

    expression: Word


@attrs.frozen
class Pipeline:
    commands: "Body"


@attrs.frozen
class Not:
    command: "Node"


@attrs.frozen
class Chain:
    """`first`, then commands that each follow `&&` or `||`."""

    first: "Node"
    rest: tuple[tuple[str, "Node"], ...]


@attrs.frozen
class Braces:
    body: "Body"


@attrs.frozen
class Subshell:
    body: "Body"
    is_background: bool = False


@attrs.frozen
class If:
    """Each clause is a condition and a body."""

    clauses: tuple[tuple["Body", "Body"], ...]
    otherwise: "Body"


@attrs.frozen
class While:
    """`step` ends each turn, even after a `continue`, as in `for ((;;))`."""

    condition: "Body"
    body: "Body"
    step: "Body" = ()


@attrs.frozen
class For:
    name: str
    words: tuple[Word, ...]
    body: "Body"


@attrs.frozen
class CaseArm:
    """`end` is `;;`, `;&` or `;;&`."""

    patterns: tuple[Word, ...]
    body: "Body"
    end: str


@attrs.frozen
class Case:
    subject: Word
    arms: tuple[CaseArm, ...]


@attrs.frozen(eq=False)
class Function:
    name: str
    body: "Node"


Node: TypeAlias = (
    Simple
    | Comment
    | Test
    | Calculation
    | Pipeline
    | Not
    | Chain
    | Braces
    | Subshell
    | If
    | While
    | For
    | Case
    | Function
)
Body: TypeAlias = tuple[Node, ...]


def plain(word: Word | VariableAssignment) -> str | None:
    """The text of a word that has no quotes and no expansions."""
    match word:
        case (Text(text, False),):
            return text
    return None
