"""Parse a chain of thought into steps and an answer. How the text is cut changes nothing."""

import re
from typing import Final, NamedTuple

from proxy.methods.answers import last_marker

#: What a line is shows within this many characters. Each pattern below is shorter, and ends at a
#: character that it requires, so a match on the start of a line is also the match on all of it.
_HEAD_LENGTH: Final = 48
_PIECES: Final = re.compile(r"[^\n]*\n|[^\n]+")
#: A plain "Answer:" is not among these, since steps use it to settle their own questions.
_ANSWER: Final = re.compile(r"[ \t>#*_-]{0,8}(?:ANSWER|(?i:final answer))[*_]{0,2} ?[:\uff1a]")
_STEP: Final = re.compile(r"[ \t>#*_-]{0,8}(?i:step) ?[0-9]{1,4}[*_]{0,2} ?[:.)\uff1a\r\n-]")
_NUMBERED: Final = re.compile(r"[#* ]{0,4}([0-9]{1,4})[.)] ")
_SPACE: Final = " \t\r\n"


class Step(NamedTuple):
    number: int
    content: str


#: A finished step, or the next piece of the answer.
Found = Step | str


class TraceParser:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        #: The text before the answer's marker.
        self._trace: list[str] = []
        #: The line so far, while it may yet turn out to be a heading. None once it cannot.
        self._head: str | None = ""
        #: The open step's heading, if there is one, and the text since.
        self._heading: str | None = None
        self._body: list[str] = []
        self._named_steps = False
        self._answer: list[str] | None = None
        #: The stars of the marker's bold type that have yet to close.
        self._stars = 0
        #: What is kept back, as it is dropped if the answer ends there.
        self._kept: list[str] = []

    @property
    def trace(self) -> str:
        return "".join(self._trace).strip()

    @property
    def answer(self) -> str:
        return "".join(self._answer or ())

    def feed(self, text: str) -> list[Found]:
        found: list[Found] = []
        for piece in _PIECES.findall(text):
            if self._answer is not None:
                self._say(piece, found)
            elif self._head is None:
                self._keep(piece)
            else:
                self._read_head(self._head + piece, found)
            if piece.endswith("\n"):
                self._head = ""
        return found

    def close(self, whole: bool) -> list[Found]:
        """In a `whole` reply, a looser marker in the last step will do for want of a proper one."""
        found: list[Found] = []
        if self._answer is not None:
            return found
        self._keep(self._head or "")
        body = "".join(self._body)
        marker = last_marker(body) if whole else None
        if marker is None:
            self._end_step(found)
            return found
        trace = "".join(self._trace)
        self._trace = [trace[: len(trace) - len(body) + marker.start()]]
        self._body = [body[: marker.start()]]
        self._begin_answer(marker[0], body[marker.end() :], found)
        return found

    def _read_head(self, line: str, found: list[Found]) -> None:
        self._head = None
        if marker := _ANSWER.match(line):
            self._begin_answer(marker[0], line[marker.end() :], found)
        elif heading := self._step_heading(line):
            self._end_step(found)
            self._heading, self._body = heading, [line[len(heading) :]]
            self._trace.append(line)
        elif len(line) >= _HEAD_LENGTH or line.endswith("\n"):
            self._keep(line)
        else:
            self._head = line

    def _step_heading(self, line: str) -> str | None:
        if named := _STEP.match(line):
            self._named_steps = True
            return named[0]
        # A numbered list is the steps only until the model names them; then it is part of one.
        numbered = None if self._named_steps else _NUMBERED.match(line)
        following = len(self.steps) + 1 + (self._heading is not None)
        return numbered[0] if numbered and int(numbered[1]) == following else None

    def _keep(self, text: str) -> None:
        self._trace.append(text)
        self._body.append(text)

    def _end_step(self, found: list[Found]) -> None:
        if self._heading is not None:
            content = "".join(self._body)
            if self._heading.count("**") == 1:
                content = content.replace("**", "", 1)
            self.steps.append(step := Step(len(self.steps) + 1, content.strip()))
            found.append(step)
        self._heading = None

    def _begin_answer(self, marker: str, rest: str, found: list[Found]) -> None:
        self._end_step(found)
        self._answer = []
        self._stars = 2 if marker.count("**") == 1 else 0
        self._say(rest, found)

    def _say(self, piece: str, found: list[Found]) -> None:
        assert self._answer is not None
        if not self._answer:
            piece = piece.lstrip(_SPACE)
            while self._stars and piece.startswith("*"):
                piece, self._stars = piece[1:].lstrip(_SPACE), self._stars - 1
        text = piece.rstrip(f"{_SPACE}*" if self._stars else _SPACE)
        if text:
            self._answer.append(said := "".join(self._kept) + text)
            self._kept.clear()
            found.append(said)
        self._kept.append(piece[len(text) :])
