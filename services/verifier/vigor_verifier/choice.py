"""Grades multiple choice: finds the answer as for math, then asks which options it names.

An answer is right if it names the right option and no other, by its letter, its value or both.
"""

import re
from collections.abc import Sequence
from functools import cached_property

from vigor_proto.golds import UnusableGold
from vigor_proto.tasks import OPTION_LETTERS
from vigor_verifier.found import Grade, quoted
from vigor_verifier.math.conclusion import (
    closing_clause,
    last_said,
    sentence_start,
    stated_or_said,
    without_closing_remarks,
)
from vigor_verifier.math.extent import own_answer
from vigor_verifier.math.extraction import LONGEST_ANSWER
from vigor_verifier.math.grader import Answer, AnswerComparer, no_answer
from vigor_verifier.math.last_number import last_number

_MARKUP = re.compile(r"\\(?:text\w*|math(?:rm|bf|it|sf)|boxed|q?quad)\b|\\[,;! ()\[\]]|[*$`{}\"“”]")
_LETTER = re.compile(
    r"(?<![\w'’\\^°./-])(?<![Vv]itamin )(?<!\d )(?:"
    # Before most words, "A" is the article and "I" the writer.
    r"(?![AI] (?!(?:is|or|and|because|since|as|seems|fits|would be|but|not|with)\b)[a-z])"
    r"([A-Z])(?![\w'’^]|\.\w|-\w| ?=)|(?<=\()([a-z])(?=\))|(?<=[Oo]ption )([a-z])\b)"
)
_LEADING_LETTER = re.compile(
    r"(?s)(?:(?i:option|choice|letter) )?[(\[]?([A-Z]|[a-z](?=\)|\.?\Z))"
    r"(?:[)\].:,]+| [-–—=]| (?=[(\d])|\Z)\s*(.*)"
)
_OPTION_LINE = re.compile(r"(?m)^[-* ]*(?:Option )?\(?([A-Z])[).:]")
_SAYS_CHOICE = re.compile(
    r"(?i)\b(?:(?:correct|right|best|final|my) (?:option|choice|one|statement|response|letter)\**"
    r"(?: (?:is|would be|must be)\b|:)|answer (?:would|has to) be\b"
    r"|(?:I|we)(?:['’]d|['’]ll| would| will)? (?:choose|pick|select|go with|settle on)\b)"
    r"|(?:故选|应选|选项[是为]|答案选)"
)
_IS_CORRECT = re.compile(r"\b(?:is|are) (?:also )?(?:the )?(?:correct|right|best|answer)\b")
_EXPLANATION = re.compile(
    r"(?i)[ ,;(]+(?P<reason>because|since|as(?! well)|which|given|while|whereas|unlike|rather than"
    r"|instead of|(?:and |but )?not)\b|(?<!\b[A-Z])[.!](?=\s)|\.(?= [A-Z][a-z]* [a-z])|\n"
)
_DENIES = re.compile(
    r"(?i)\b(?:not|never|neither|nor|except|but|wrong|incorrect|cannot|unlikely|eliminated?"
    r"|ruled? out|if|whether|or|maybe|perhaps|might|could)\b|n['’]t\b|\?|不|或"
)
_RECONSIDERS = re.compile(
    r"(?i)(?:\b(?:maybe|perhaps|possibly|alternatively|actually|wait|instead|meant|also|too|equally"
    r"|as well|answer is)\b|^\W*(?:or|and|no)\b|\b(?:could|might|may) be\b)"
)
_REJECTS = re.compile(r"(?i)\b(?:not|wrong|incorrect|false|fails?|ruled out)\b|n['’]t\b")
_WITHDRAWS = re.compile(
    r"(?i)^\W*(?:no|wait|actually|but)\b.{0,20}\b(?:that|this|it)\b.{0,5} wrong"
)
_NUMBER_FIRST = re.compile(r"[$\\( -]*(?:\d|[dt]?frac|sqrt)")
_SENTENCE = re.compile(r"[A-Za-z]+,? [a-z]|because|since")
# In "B. Argon is inert, unlike oxygen", the words after the option's text are a remark.
_OWN_SENTENCE = re.compile(
    r"^(\W*\w\W+?[\ue000-\ue0ff]) (?=[a-z])"
    r"(?!and|or|is (?:wrong|incorrect|not (?:right|correct|it)))"
)
# Stands for an option's text, whose own words and letters must not be read as the model's.
_MASK = 0xE000


class Choices:
    def __init__(self, options: Sequence[str], answer: str) -> None:
        self.options = dict(zip(OPTION_LETTERS, options, strict=False))
        self.answer = answer
        self._plain = {letter: _plain(text).rstrip(".") for letter, text in self.options.items()}

    @cached_property
    def _values(self) -> dict[str, Answer]:
        short = {letter: text for letter, text in self.options.items() if len(text) <= 200}
        return {letter: Answer(text.strip(), is_gold=True) for letter, text in short.items()}

    def named(self, stated: str, question: str) -> set[str]:
        """The letters of the options that an answer offers; none if it contradicts itself."""
        text = _plain(stated)
        leading = _LEADING_LETTER.fullmatch(text)
        letter = leading[1].upper() if leading else ""
        value = leading[2] if leading and letter in self.options else None
        if value is not None and (not value or self._is_text_of(letter, value)):
            return {letter}
        if whole := self._with_text(text):
            return whole
        masked = self._masked(text)
        claim, remark = _split(masked if value is None else _OWN_SENTENCE.sub(r"\1\n", masked, 1))
        if _DENIES.search(claim) or self._is_reconsidered(claim, remark):
            return set()
        letters = self._mentioned(claim) | (set() if value is None else {letter})
        if len(letters) != 1:
            return letters or self._with_value(stated, question)
        return set() if self._is_contradicted(min(letters), stated, question) else letters

    def _is_contradicted(self, letter: str, stated: str, question: str) -> bool:
        """A value beside the letter must be that option's: not another's, nor a stray number."""
        value = _beside_letter(stated, letter)
        if not value or _SENTENCE.match(_plain(value)):
            return False
        if named := self._with_value(value, question):
            return letter not in named
        own = self._plain[letter]
        return bool(_NUMBER_FIRST.match(own) and _NUMBER_FIRST.match(_plain(value))) and (
            not _plain(value).startswith(own + " ")
        )

    def _is_text_of(self, letter: str, text: str) -> bool:
        return text.rstrip(".").lower() == self._plain[letter].lower()

    def _with_text(self, text: str) -> set[str]:
        text = text.rstrip(".")
        exact = {letter for letter, plain in self._plain.items() if plain == text}
        found = exact or {k for k, plain in self._plain.items() if plain.lower() == text.lower()}
        # Options may repeat, and then the value names the right one as much as any.
        return {self.answer} if self.answer in found else found

    def _with_value(self, stated: str, question: str) -> set[str]:
        comparer = AnswerComparer(0, question)
        is_sentence = not _NUMBER_FIRST.match(stated) or "=" in stated
        for value in filter(None, (stated, last_number(stated) if is_sentence else None)):
            if found := {k for k, gold in self._values.items() if comparer.says(gold, value)}:
                return found
        return set()

    def _masked(self, text: str) -> str:
        """Numbers are left to be compared by value, since `1/2` holds the texts `1` and `2`."""
        for _, plain in sorted(self._plain.items(), key=lambda option: -len(option[1])):
            if re.search(r"[^\W\d]{2}", plain) and "\\" not in plain:
                words = re.sub(r"(?i)^(?:the|an?) (?=\w{3})", "", plain)
                pattern = rf"(?<![A-Za-z\d-]){re.escape(words)}(?![A-Za-z\d]|-\w)"
                # "No" and "NO" may be options, and also words of the reply.
                flags = re.IGNORECASE if len(words) > 3 else re.NOFLAG
                mask = chr(_MASK + ord(min(self._with_text(plain))))
                text = re.sub(pattern, mask, text, flags=flags)
        return text

    def _mentioned(self, masked: str) -> set[str]:
        letters = {letter[letter.lastindex or 0].upper() for letter in _LETTER.finditer(masked)}
        letters |= set("".join(re.findall(r"\b[A-Z](?:[/-][A-Z])+\b", masked)))
        values = {letter for letter in self.options if chr(_MASK + ord(letter)) in masked}
        return (letters & set(self.options)) | values

    def _is_reconsidered(self, claim: str, remark: str) -> bool:
        """A remark may discuss other options, but not offer one."""
        chosen = self._mentioned(claim)
        return bool(_WITHDRAWS.search(remark)) or any(
            _RECONSIDERS.search(sentence)
            and not _REJECTS.search(sentence)
            and self._mentioned(sentence) - chosen
            for sentence in re.split(r"(?<=[.!?])\s", remark)
        )


def read_choices(options: Sequence[str], answer: str) -> Choices:
    """Raises `UnusableGold`."""
    choices = Choices(options, answer)
    if answer not in choices.options:
        raise UnusableGold(f"the answer is {answer}, but there are only {len(options)} options")
    if not choices.options[answer].strip():
        raise UnusableGold(f"the answer is {answer}, and that option is empty")
    return choices


def grade_choice(
    choices: Choices,
    reply: str,
    answer_format: str,
    prompt: str = "",
    finish_reason: str | None = None,
) -> Grade:
    """Whether the reply, which holds no reasoning, is right; and the answer found in it."""
    text, is_cut_off = own_answer(reply, prompt, finish_reason)
    stated, text = stated_or_said(text, answer_format)
    if stated is None and answer_format == "any":
        text = text.strip()
        stated = _declared(text) or (None if is_cut_off else _unmarked(choices, text, prompt))
    if not stated or len(stated) > LONGEST_ANSWER:
        return Grade(False, no_answer(stated, answer_format, is_cut_off))
    named = choices.named(stated, prompt)
    names = f"option {', '.join(sorted(named))}" if named else "no one option"
    found = quoted(stated)
    return Grade(named == {choices.answer}, f"answer: {found} ({names})", found)


def _declared(text: str) -> str | None:
    """What follows the last "the answer is" or "the correct option is", with the text after it."""
    starts = [says.end() for says in _SAYS_CHOICE.finditer(text)][-1:]
    if said := last_said(text):
        starts.append(text.find(said.text, said.start + len("nswer")))
    return text[max(starts) :][:LONGEST_ANSWER].lstrip(" :*\n") if starts else None


def _unmarked(choices: Choices, text: str, prompt: str) -> str | None:
    """The sentences that call an option correct; or an opening line; or else the last sentence."""
    text = without_closing_remarks(text)
    verdicts = [
        closing_clause(text[sentence_start(text, verdict.start()) : verdict.start()])
        for verdict in list(_IS_CORRECT.finditer(text))[-len(OPTION_LETTERS) :]
    ]
    if verdicts := [verdict for verdict in verdicts if choices.named(verdict, prompt)]:
        return " and ".join(verdicts)
    first, _, rest = text.partition("\n")
    is_listing = _OPTION_LINE.match(rest.lstrip())
    opens_with_letter = _LEADING_LETTER.fullmatch(_plain(first[:LONGEST_ANSWER]))
    if (opens_with_letter and not is_listing) or (not rest and ". " not in first.rstrip(". ")):
        return text[:LONGEST_ANSWER]
    last_line = text.rpartition("\n")[2]
    if _OPTION_LINE.match(last_line):
        return last_line if len(set(_OPTION_LINE.findall(text))) == 1 else None
    return closing_clause(text)


def _plain(text: str) -> str:
    return re.sub(r"[ \t]+", " ", _MARKUP.sub(" ", text)).strip().replace(" .", ".")


def _split(masked: str) -> tuple[str, str]:
    """What is claimed, and the remarks after it. A reason for the claim is in neither."""
    end = _EXPLANATION.search(masked)
    if not end:
        return masked, ""
    remark = masked[end.end() :]
    return masked[: end.start()], re.sub(r"^[^.\n]*", "", remark) if end["reason"] else remark


def _beside_letter(stated: str, letter: str) -> str:
    """The 14 of "(D) 14" or "14 (D)", with its LaTeX kept."""
    line = stated.partition("\n")[0].replace("**", "")
    parts = re.split(rf"\(?(?<![A-Za-z\\]){letter}\b", line, maxsplit=1)
    if len(parts) == 1:
        return ""
    after = re.sub(r"^(?:[)\]}.:,= ]|\\[ ,;]|[-–—] )+", "", parts[1]).strip()
    after = after.removesuffix("}") if after.count("}") > after.count("{") else after
    before = re.sub(r"(?i)[ ,(]*(?:option|choice)? ?\Z", "", parts[0])
    return after or (before if _NUMBER_FIRST.match(before) else "")
