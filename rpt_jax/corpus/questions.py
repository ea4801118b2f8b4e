"""Questions with known answers: open-ended for RLVR, and multiple-choice for zero-shot evaluation."""

import contextlib
import functools
import json
import logging
import string
from collections.abc import Iterator
from typing import NamedTuple

from rpt_jax.config.options import DataConfig
from rpt_jax.corpus.document_sources import allocate_max_documents, sample_items
from rpt_jax.corpus.numbers import remove_thousands_separators
from rpt_jax.corpus.records import ReadOptions, Record, convert_to_text
from rpt_jax.corpus.sources import read_source, split_source_names
from rpt_jax.errors import UserError
from rpt_jax.tokenizer.tokenizer import Message

logger = logging.getLogger(__name__)

LETTERS = string.ascii_uppercase
_QUESTION_FIELDS = ("prompt", "problem", "question")
_GROUND_TRUTH_FIELD = "reward_model.ground_truth"


class Question(NamedTuple):
    messages: list[Message]
    answers: list[str]  # Each of them is correct.


class QuestionSource(NamedTuple):
    name: str  # Its entry in `data.path`.
    questions: list[Question]


class MultipleChoiceQuestion(NamedTuple):
    question: str
    options: list[str]
    answer: str  # The letter of the correct option.
    category: str


def _read_records(source_name: str, options: ReadOptions) -> Iterator[Record]:
    """Yields the source's records, except those in which every field is empty."""
    records = read_source(source_name, options)
    return (record for record in records if any(record.fields[name] != "" for name in record.fields))


def read_question_sources(config: DataConfig, section: str = "data") -> list[QuestionSource]:
    """Reads `config.path` in the format of verl, Skywork-OR1 or GSM8K, or with the fields `problem` and `answer`."""
    options = ReadOptions(f"{section}.path", tuple((name,) for name in _QUESTION_FIELDS), split=config.split)
    names = split_source_names(config.path, options.key)
    sources = []
    for name, max_count in zip(names, allocate_max_documents(config, len(names)), strict=True):
        records = sample_items(functools.partial(_read_records, name, options), max_count, config)
        if not (source_questions := list(map(_parse_question, records))):
            raise UserError(f"{options.key}: {name} contains no questions.")
        sources.append(QuestionSource(name, source_questions))
    return sources


def _parse_question(record: Record) -> Question:
    question_field = next(filter(record.has_field, _QUESTION_FIELDS), "problem")
    prompt = record.get_field(question_field)
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        turns = [Record(f"a message of {record.location}", message) for message in prompt]
        messages = [{"role": turn.get_text("role"), "content": turn.get_text("content")} for turn in turns]
    else:
        messages = [{"role": "user", "content": record.get_text(question_field)}]
    answers = [answer.strip() for answer in _parse_answers(record) if answer.strip()]
    if not answers or not messages or not messages[-1]["content"].strip():
        raise UserError(f"{record.location} has an empty question or answer. Complete or remove the record.")
    return Question(messages, answers)


def _parse_answers(record: Record) -> list[str]:
    """Returns the accepted answers. The field contains one answer or a list of them."""
    has_ground_truth = record.has_field(_GROUND_TRUTH_FIELD) and record.get_field(_GROUND_TRUTH_FIELD) is not None
    name = _GROUND_TRUTH_FIELD if has_ground_truth else "answer"
    if isinstance(value := record.get_field(name), list):
        answers = [convert_to_text(item, f"{name}.{index}", record.location) for index, item in enumerate(value)]
    else:
        answers = _parse_json_answers(record.get_text(name))
    return list(map(_remove_solution, answers))


def _parse_json_answers(text: str) -> list[str]:
    """Skywork-OR1 and CSV files store a list of strings as JSON. A list of numbers is one answer: an interval."""
    try:
        answers = json.loads(text)
    except (ValueError, RecursionError):
        return [text]
    return answers if isinstance(answers, list) and all(isinstance(answer, str) for answer in answers) else [text]


def _remove_solution(answer: str) -> str:
    """GSM8K stores a worked solution that ends in "#### 1,200"."""
    _, marker, final_answer = answer.rpartition("####")
    return remove_thousands_separators(final_answer) if marker else answer


def read_multiple_choice(
    path: str, max_count: int, split: str = "train", seed: int = 0
) -> list[MultipleChoiceQuestion]:
    """Reads a uniform sample of `max_count` questions in the format of MMLU-Pro or SuperGPQA. 0 reads all."""
    options = ReadOptions("zeroshot.path", (("question", "options"),), split=split)

    def read_records() -> Iterator[Record]:
        return (record for name in split_source_names(path, options.key) for record in _read_records(name, options))

    records = sample_items(read_records, max_count, DataConfig(document_sampling="uniform", split_seed=seed))
    if not (questions := list(map(_parse_multiple_choice, records))):
        raise UserError(f"zeroshot.path: {path} contains no questions.")
    return questions


def _parse_multiple_choice(record: Record) -> MultipleChoiceQuestion:
    if isinstance(options := record.get_field("options"), str):  # A CSV cell stores the list as JSON.
        with contextlib.suppress(ValueError, RecursionError):
            options = json.loads(options, parse_int=str, parse_float=str)
    if not isinstance(options, list) or not 1 < len(options) <= len(LETTERS):
        raise UserError(f"'options' in {record.location} must be a list of 2 to {len(LETTERS)} strings.")
    if not record.get_text("question").strip():
        raise UserError(f"{record.location} has an empty question. Complete or remove the record.")
    answer_field = "answer_letter" if record.has_field("answer_letter") else "answer"
    if (answer := record.get_text(answer_field).strip().upper()) not in list(LETTERS[: len(options)]):
        raise UserError(
            f"{answer_field!r} in {record.location} is {answer[:40]!r} but must be the letter of an option."
        )
    if record.has_field("answer_index") and record.get_text("answer_index") != str(LETTERS.index(answer)):
        logger.warning(f"In {record.location}, 'answer_index' disagrees with the letter {answer}. Using the letter.")
    category_fields = (name for name in ("category", "discipline") if record.has_field(name) and record.get_field(name))
    category = next(map(record.get_text, category_fields), "")
    option_texts = [convert_to_text(option, "options", record.location) for option in options]
    return MultipleChoiceQuestion(record.get_text("question"), option_texts, answer, category)
