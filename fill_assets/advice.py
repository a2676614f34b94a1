"""A next step as data: the commands and options that a sentence names, for each front end to word in its own way."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass

PROGRAM = "fill-comment-fields"


@dataclass(frozen=True)
class Option:
    name: str
    """As its flag, without the dashes in front."""
    value: object = None
    """None names the option alone, and True turns a switch on."""

    @property
    def identifier(self) -> str:
        return self.name.replace("-", "_")

    def __str__(self) -> str:
        given = self.value is not None and self.value is not True
        return f"--{self.name} {shlex.quote(str(self.value))}" if given else f"--{self.name}"


@dataclass(frozen=True)
class Command:
    name: str
    options: tuple[Option, ...] = ()

    @classmethod
    def of(cls, name: str, /, **options: object) -> "Command":
        return cls(name, tuple(Option(key.replace("_", "-"), value) for key, value in options.items()))

    def adding(self, *options: Option) -> "Command":
        return Command(self.name, (*self.options, *options))

    def __str__(self) -> str:
        """The whole command, as it can be pasted into a shell."""
        return " ".join([PROGRAM, self.name, *map(str, self.options)])


Wording = Callable[[Option | Command], str]


def in_the_shell(term: Option | Command) -> str:
    return f"`{term}`" if isinstance(term, Command) else str(term)


class Advice:
    """A sentence with a {} for each term. A term is an option, a command, more advice, or text, which stays text."""

    def __init__(self, sentence: str, *terms: object) -> None:
        self.sentence, self.terms = sentence, terms

    @classmethod
    def joined(cls, *sentences: "Text") -> "Advice":
        given = [sentence for sentence in sentences if sentence]
        return cls(" ".join(["{}"] * len(given)), *given)

    def worded(self, wording: Wording) -> str:
        return self.sentence.format(*(worded(term, wording) for term in self.terms))

    def steps(self) -> Iterator[Option | Command]:
        for term in self.terms:
            if isinstance(term, Advice):
                yield from term.steps()
            elif isinstance(term, Option | Command):
                yield term

    def __str__(self) -> str:
        return self.worded(in_the_shell)


Text = str | Advice


def worded(term: object, wording: Wording) -> str:
    if isinstance(term, Advice):
        return term.worded(wording)
    return wording(term) if isinstance(term, Option | Command) else str(term)


SEE_STATUS = Advice("See {}.", Command("status"))
