"""Reads commands, by recursive descent."""

import re

from eeplan.deployment._gaps import Gap
from eeplan.deployment._shell import _tree as tree
from eeplan.deployment._shell._lexer import PLACEHOLDER, Lexer
from eeplan.deployment._shell._tree import Body, Node, Text, VariableAssignment, Word, plain
from eeplan.errors import PlanError

DECLARES = ("export", "local", "declare", "typeset", "readonly")

_BLANK = r"(?:[ \t]|\\\n)*+"
_BOUNDARY = r"(?![^\s;&|()<>])"
_KEYWORD = rf"(?:if|then|elif|else|fi|case|esac|for|select|while|until|do|done|function|time|\{{|\}}|!|\[\[){_BOUNDARY}"
_ASSIGNMENT = r"(?P<name>[A-Za-z_][A-Za-z0-9_]*+)(?:\[(?P<index>(?:[^][\n]|\[[^][\n]*+\])*+)\])?(?P<plus>\+?)="
_REDIRECTION = rf"(?!{PLACEHOLDER}|[<>]\()(?:\d|&)?(<<<|<<-?|>>|[<>][&|>]?){_BLANK}"
_TYPOGRAPHIC = re.compile("[\u2018\u2019\u201c\u201d\u2013\u2014\u2212\xa0\u202f\u200b]")


def parse(text: str, line: int = 1) -> Body:
    return _Parser(text, line).body()


class _Parser(Lexer):
    def __init__(self, text: str, first_line: int = 1, depth: int = 0) -> None:
        super().__init__(text, first_line, depth)
        self._documents: list[tuple[tree.Input, Word, bool]] = []  # whose text starts after the next line end

    def body(self, *closers: str) -> Body:
        nodes: list[Node] = []
        with self.nested():
            while True:
                nodes += self._gap()
                closer = self.sees(rf"{_KEYWORD}|\)|;;|;&")
                if self.at >= len(self.text) or (closer and closer[0] in closers):
                    return tuple(nodes)
                chain = self._chain()
                end = self.take(rf"{_BLANK}(&|;(?![;&]))")
                nodes.append(tree.Subshell((chain,), is_background=True) if end and end[1] == "&" else chain)

    def _gap(self) -> list[Node]:
        """Passes blank lines, and returns the comments among them."""
        comments: list[Node] = []
        while found := self.take(rf"{_BLANK}(#[^\n]*|\n|\Z)"):
            if found[1] == "\n":
                self._read_documents()
            elif found[1]:
                comments.append(tree.Comment(found[1]))
            else:
                break
        self.take(_BLANK)
        return comments

    def _read_documents(self) -> None:
        for document, tag, strips_tabs in self._documents:
            name = re.escape("".join(part.text if isinstance(part, Text) else part.source for part in tag))
            document.line = self.line
            indent = r"\t*" if strips_tabs else ""
            found = self.take(rf"(.*?)(?:(?<=\n){indent}{name}(?:\n|\Z|(?=\)))|\Z)")
            assert found
            text = re.sub(r"(?m)^\t+", "", found[1]) if strips_tabs else found[1]
            document.text = self.within(text, document.line).quoted() if plain(tag) else (Text(text, True),)
        self._documents = []

    def _chain(self) -> Node:
        first = self._pipeline()
        rest = []
        while found := self.take(rf"{_BLANK}(&&|\|\|)"):
            self._gap()
            rest.append((found[1], self._pipeline()))
        return tree.Chain(first, tuple(rest)) if rest else first

    def _pipeline(self) -> Node:
        self.take(rf"time{_BOUNDARY}{_BLANK}")
        is_negated = self.take(rf"!{_BOUNDARY}{_BLANK}")
        commands = [self._command()]
        while self.take(rf"{_BLANK}\|(?!\|)&?"):
            self._gap()
            commands.append(self._command())
        command = tree.Pipeline(tuple(commands)) if len(commands) > 1 else commands[0]
        return tree.Not(command) if is_negated else command

    def _command(self) -> Node:
        name = r"[\w:.-]++"
        brackets = rf"{_BLANK}\({_BLANK}\)"
        if found := self.take(rf"function[ \t]+(?P<declared>{name})(?:{brackets})?|(?P<bare>{name}){brackets}"):
            self._gap()
            with self.nested():
                return tree.Function(found["declared"] or found["bare"], self._command())
        if (compound := self._compound()) is None:
            return self._simple()
        while self.take(_BLANK) and self._redirection():
            pass
        return compound

    def _compound(self) -> Node | None:
        line = self.line
        if self.sees(r"\(\(") and (text := self.calculation()) is not None:
            return tree.Calculation(self.within(text, line).quoted())
        found = self.take(rf"{_KEYWORD}|\(")
        match found and found[0]:
            case None:
                return None
            case "(":
                return tree.Subshell(self._until(")", "(", line))
            case "{":
                return tree.Braces(self._until("}", "{", line))
            case "if":
                return self._if(line)
            case "while":
                return tree.While(self._until("do", "while", line), self._until("done", "while", line))
            case "until":
                condition = tree.Not(tree.Braces(self._until("do", "until", line)))
                return tree.While((condition,), self._until("done", "until", line))
            case "for" | "select" as keyword:
                return self._for(keyword, line)
            case "case":
                return self._case(line)
            case "[[":
                return self._test(line)
            case other:
                raise _unexpected(str(other), line)

    def _until(self, closer: str, opener: str, line: int) -> Body:
        body = self.body(closer)
        self.close(re.escape(closer), f"`{opener}`", line)
        return body

    def _if(self, line: int) -> tree.If:
        clauses: list[tuple[Body, Body]] = []
        while not clauses or self.take("elif"):
            clauses.append((self._until("then", "if", line), self.body("elif", "else", "fi")))
        self.take("else")
        return tree.If(tuple(clauses), self._until("fi", "if", line))

    def _for(self, keyword: str, line: int) -> Node:
        self.take(_BLANK)
        if self.sees(r"\(\(") and (text := self.calculation()) and text.count(";") == 2:
            start, condition, step = (
                tree.Calculation(self.within(part.strip() or "1", line).quoted()) for part in text.split(";")
            )
            return tree.Braces((start, tree.While((condition,), self._loop_body(line), (step,))))
        if not (name := self.take(r"\w+")):
            raise _unexpected(keyword, line)
        self._gap()
        words = [tree.ALL_ARGUMENTS]
        if self.take(rf"in{_BOUNDARY}"):
            words = []
            while self.take(_BLANK) and not self.sees("#") and (word := self.word()):
                words.append(word)
        if keyword == "select":
            words = [(Text(Gap("select", is_many=True).mark, False),)]
        return tree.For(name[0], tuple(words), self._loop_body(line))

    def _loop_body(self, line: int) -> Body:
        self.take(rf"{_BLANK};")
        self._gap()
        if self.take(r"\{"):
            return self._until("}", "for", line)
        self.close("do", "`for`", line)
        return self._until("done", "for", line)

    def _case(self, line: int) -> tree.Case:
        self.take(_BLANK)
        subject = self.word()
        self._gap()
        self.close("in", "`case`", line)
        self._gap()
        arms = []
        while not self.take(f"esac{_BOUNDARY}"):
            self.take(rf"\({_BLANK}")
            patterns = [self.word()]
            while self.take(rf"{_BLANK}\|{_BLANK}"):
                patterns.append(self.word())
            self.close(rf"{_BLANK}\)", "`case`", line)
            body = self.body(";;", ";&", "esac")
            end = self.take(";;&|;;|;&")
            arms.append(tree.CaseArm(tuple(patterns), body, end[0] if end else ";;"))
            self._gap()
        return tree.Case(subject, tuple(arms))

    def _test(self, line: int) -> tree.Test:
        tokens: list[Word] = []
        while self.take(r"(?:\s|\\\n)*") and not self.take(rf"\]\]{_BOUNDARY}"):
            if tokens and plain(tokens[-1]) == "=~":
                token = self.word(" \t\n")
            elif found := self.take(r"&&|\|\||[()<>|]"):
                token = (Text(found[0], False),)
            else:
                token = self.word()
            if not token:
                raise PlanError(f"line {line}: [[ is never closed", "close it")
            tokens.append(token)
        return tree.Test(tuple(tokens))

    def _redirection(self) -> tree.Input | Word | None:
        """What it reads, or the file that it writes; `Input()` for any other. None if there is none here."""
        if not (found := self.take(_REDIRECTION)):
            return None
        target = self.word()
        if found[1] == "<<<":
            return tree.Input((*target, Text("\n", True)), self.line)
        if found[1] in ("<<", "<<-"):
            self._documents.append((tree.Input(line=self.line), target, found[1] == "<<-"))
            return self._documents[-1][0]
        return target if target and found[1] in (">", ">>") else tree.Input()

    def _simple(self) -> tree.Simple:
        line = self.line
        start = self.at
        words: list[Word | VariableAssignment] = []
        given = None
        output: Word = ()
        may_assign = True
        while self.take(_BLANK) and not self.sees("#"):
            if redirection := self._redirection():
                if not isinstance(redirection, tree.Input):
                    output = output or redirection
                elif redirection.line:
                    given = redirection
            elif may_assign and (found := self.take(_ASSIGNMENT)):
                words.append(self._assignment(found))
            elif word := self.word():
                words.append(word)
                may_assign = plain(next(w for w in words if not isinstance(w, VariableAssignment))) in DECLARES
            else:
                break
        if self.at == start or self.sees(r"\("):
            raise _unexpected(self.text[self.at : self.at + 1] or "the end", self.line)
        comment = self.sees(rf"[&;]?{_BLANK}(#[^\n]*)")
        return tree.Simple(line, tuple(words), given, output, comment[1] if comment else "", _typographic(words))

    def _assignment(self, head: re.Match[str]) -> VariableAssignment:
        line = self.line
        index = None if head["index"] is None else self.within(head["index"], line).quoted()
        if not self.take(r"\("):
            return VariableAssignment(head["name"], index, bool(head["plus"]), self.word())
        elements = []
        self._gap()
        while element := self.word():
            elements.append(element)
            self._gap()
        self.close(r"\)", "the list", line)
        return VariableAssignment(head["name"], index, bool(head["plus"]), (), tuple(elements))


def _typographic(words: list[Word | VariableAssignment]) -> str:
    for word in words:
        for part in word.value if isinstance(word, VariableAssignment) else word:
            if isinstance(part, Text) and not part.is_quoted and (found := _TYPOGRAPHIC.search(part.text)):
                return found[0]
    return ""


def _unexpected(what: str, line: int) -> PlanError:
    return PlanError(f"line {line}: a shell does not expect `{what}` here", "mend the script, or quote the text")
