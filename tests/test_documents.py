"""Reading corpora: every format, common variations of it, and the errors for invalid files."""

import csv
import gzip
import importlib.util
import io
import json
import sys

import hypothesis
import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest
import tiny
from hypothesis import strategies

from rpt_jax import UserError
from rpt_jax.config.options import DataConfig
from rpt_jax.corpus import json_formats, records
from rpt_jax.corpus.decompression import zstd
from rpt_jax.corpus.document_sources import open_sources
from rpt_jax.corpus.documents import concatenate_sources, read_corpus
from rpt_jax.corpus.questions import read_multiple_choice, read_question_sources
from rpt_jax.files import compute_fingerprint

LINES = '{"problem": " 1 + 1?", "solution": "007\u2028"}\n{"problem": "é,\\n\\"a\\"", "solution": "1.50"}\n'
TABLE = 'problem,solution\n 1 + 1?,007\u2028\n"é,\n""a""",1.50\n'
TEXTS = [" 1 + 1?\n\n007\u2028", 'é,\n"a"\n\n1.50']


@pytest.fixture
def read_texts(tmp_path):
    def read_texts(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_corpus(DataConfig(path=str(tmp_path / name), **options)).texts

    return read_texts


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text + "\n \n",
        lambda text: text.rstrip("\n"),
        lambda text: text.replace("problem", "Problem ").replace("solution", "SOLUTION"),
    ],
)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a b, [c].JSONL", LINES),
        ("lines.json", LINES.replace('"1.50"', '1.50, "unused": [{}], "unused": NaN')),
        ("array.json", "[\n" + LINES.replace("}\n{", "} ,\n {") + "]\n"),
        ("a.CSV", TABLE),
        ("spaced.csv", TABLE.replace("m,", "m, ").replace(" 1 + 1?,", '" 1 + 1?", ').replace('",1', '", 1')),
        ("titled.csv", "Set 1\n,\nProblems, by term\n" + TABLE),
        ("excel.csv", "sep=;\n" + TABLE.replace("m,", "m;").replace("?,", "?;").replace('",', '";') + ";\n"),
        ("a.tsv", TABLE.replace("m,", "m\t").replace("?,", "?\t").replace('",', '"\t')),
    ],
)
def test_format_variations_yield_the_same_text(read_texts, name, content, transform):
    assert read_texts(name, transform(content)) == TEXTS


def serialize_rows(rows, extension):
    table = pyarrow.Table.from_pylist(rows)
    sink = io.BytesIO()
    match extension:
        case "jsonl":
            return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        case "json":
            return json.dumps(rows, indent=2).encode()
        case "csv" | "tsv":
            text = io.StringIO()
            writer = csv.DictWriter(
                text,
                rows[0],
                delimiter="\t" if extension == "tsv" else ",",
                lineterminator="\n",
                quoting=csv.QUOTE_ALL,
            )
            writer.writeheader()
            writer.writerows(rows)
            return text.getvalue().encode()
        case "parquet":
            pyarrow.parquet.write_table(table, sink, row_group_size=2)
        case "feather":
            pyarrow.feather.write_feather(table, sink)
        case "arrow":
            with pyarrow.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "feather", "arrow"]
CODECS = {"": bytes, ".gz": gzip.compress, ".ZST": lambda content: pyarrow.compress(content, "zstd", asbytes=True)}
SPECIAL_CHARACTER_TEXTS = strategies.text(
    strategies.sampled_from(list("07.e ,;|\"'\\[]{}\t\n\r\0\x85\u2028\ufeffé好\U0001f600")), max_size=12
)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    strategies.lists(
        strategies.tuples(SPECIAL_CHARACTER_TEXTS | strategies.none(), SPECIAL_CHARACTER_TEXTS), max_size=6
    ),
    strategies.data(),
)
def test_text_round_trips_through_every_format(tmp_path_factory, pairs, data):
    pairs = [*pairs, ("null", "NA")]
    directory = tmp_path_factory.mktemp("formats")
    rows = [{"id": index, "question": first, "answer": second} for index, (first, second) in enumerate(pairs)]
    expected = [list(filter(None, pair)) for pair in pairs if "".join(filter(None, pair)).strip()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_formats, "_CHUNK_CHARACTERS", data.draw(strategies.integers(1, 50)))
        for extension in FORMATS:
            codec = data.draw(strategies.sampled_from(list(CODECS)))
            (path := directory / f"a.{extension}{codec}").write_bytes(CODECS[codec](serialize_rows(rows, extension)))
            config = DataConfig(path=str(path))
            sources = open_sources(config)
            corpus = concatenate_sources(sources)
            assert list(corpus.read_documents()) == expected and corpus.fingerprint == compute_fingerprint(expected)
            assert sources[0].counts["empty"] == len(pairs) - len(expected)


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet", "feather", "jsonl.gz", "jsonl.ZST"])
def test_truncated_file_error_names_the_file(read_texts, extension):
    format_extension, dot, codec = extension.partition(".")
    rows = [{"text": f"document {index}"} for index in range(50)]
    content = CODECS[dot + codec](serialize_rows(rows, format_extension))
    with pytest.raises(UserError, match=f"a.{extension}"):
        read_texts(f"a.{extension}", content[:-9])


def test_text_unit_defaults_to_paragraph_for_one_file_and_file_for_several(read_texts, tmp_path):
    book = "# One\n\n  Indented,\u2028still\ntwo lines. \n \n\n007\n"
    for variant in (book, "\ufeff\n" + book.replace("\n", "\r\n") + "\r\n", book[:-1], book.replace("\n", "\r")):
        assert read_texts("a.md", variant) == ["# One", "  Indented,\u2028still\ntwo lines. ", "007"]
        assert read_texts("a.md", variant, text_unit="line") == [
            "# One",
            "  Indented,\u2028still",
            "two lines. ",
            "007",
        ]
        assert read_texts("a.md", variant, text_unit="file") == [book[:-1]]
    for name, content in {"deeper/b.TXT": "b", "empty.txt": "", ".git/c.txt": "c", "._a.md": "d", "e.png": "e"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    [source] = open_sources(DataConfig(path=str(tmp_path)))
    assert list(source) == [[book[:-1]], ["b"]] and source.counts["empty"] == 1
    assert source.format_summary().endswith(f'Not read as data: 1 of its files, such as "{tmp_path}/e.png"')


def test_directories_globs_and_multiple_sources_are_read(tmp_path):
    (tmp_path / "set").mkdir()
    for name, content in {
        "set/2.parquet": serialize_rows([{"meta": {"body": "c"}, "when": 1}], "parquet"),
        "set/1.jsonl": b'{"meta": {"Body": "a"}}\n{"meta": null}\n{"meta.body": "b"}',
        "set/README.md": b"About",
        "set/dataset_info.json": b"{}",
        "chat.jsonl": b'{"turns": [{"said": "x"}, {"said": "y"}]}\n' * 5,
    }.items():
        (tmp_path / name).write_bytes(content)

    (tmp_path / "set/3.jsonl").symlink_to(tmp_path / "blob")
    (tmp_path / "blob").write_text('{"meta": null}\n{"meta": {"body": "d"}}')

    def read_texts(path, **options):
        return read_corpus(DataConfig(path=path.format(tmp_path), **options)).texts

    assert (
        read_texts("{0}/set", fields="meta.body") == read_texts("{0}/s*/*", fields="meta.body") == ["a", "b", "c", "d"]
    )
    two_sources = {"path": "{0}/set, {0}/chat.jsonl", "fields": "meta.body; turns.1.said,turns.0.said"}
    assert read_texts(**two_sources, max_documents=4, weights=(1.0, 3.0)) == ["a", *["y\n\nx"] * 3]
    for options, message in [
        (two_sources | {"weights": (1.0,)}, "data.weights has 1 parts"),
        ({"path": "{0}/*.csv"}, "no file of JSONL"),
        ({"path": "{0}/chat.jsonl", "fields": "turns"}, "is a list, not text.*'turns.0'"),
        ({"path": "{0}/set/2.parquet"}, r"Set data.fields.*row 1 has \['meta', 'when'\]"),
    ]:
        with pytest.raises(UserError, match=message):
            read_texts(**options)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_utf16_and_utf32_are_read(read_texts, encoding):
    assert read_texts("a.jsonl", LINES.encode(encoding)) == read_texts("a.csv", TABLE.encode(encoding)) == TEXTS


@pytest.mark.parametrize("indent", [None, 2])
def test_json_file_can_be_one_object_or_wrap_its_records(read_texts, indent):
    def read_json_value(value, **options):
        return read_texts("a.json", json.dumps(value, indent=indent), **options)

    articles = [{"paragraphs": [{"context": "a"}, {"context": "b"}]}, {"paragraphs": [{"context": "c"}]}]
    assert read_json_value({"text": "a", "replies": [{"text": "b"}]}) == ["a"]
    assert read_json_value({"version": 1, "data": articles}, fields="data.1.paragraphs.0.context") == ["c"]
    assert read_json_value({"version": 1, "data": articles}, fields="context") == ["a", "b", "c"]
    assert read_json_value({"test": [{"text": "a"}], "train": [{"text": "b"}, {"text": "c"}]}) == ["b", "c"]
    with pytest.raises(UserError, match=r"records under each of \['posts', 'replies'\]"):
        read_json_value({"posts": [{"text": "a"}], "replies": [{"text": "b"}]})
    assert read_texts("a.json", "\n".join(json.dumps({"text": text}, indent=indent) for text in "ab")) == ["a", "b"]


def test_unescaped_quotes_in_tsv_do_not_merge_rows(read_texts):
    for content in ('id\ttext\n1\t"Open\n2\tmiddle\n\n3\t9"\n', 'text\tid\n"Open\t1\n9"\t2\n'):
        with pytest.raises(UserError, match="line 2: a quote joins"):
            read_texts("a.tsv", content)
    quoted = 'id\ttext\n1\t"two\nlines"\n2\t"if a:\n\treturn"\n3\t9" wide\n'
    assert read_texts("a.tsv", quoted) == ["two\nlines", "if a:\n\treturn", '9" wide']


def test_only_one_space_after_each_delimiter_is_dropped(read_texts):
    content = 'id, question, answer\n1, "a ""b"", c",  next\n2,  d,e\n'
    assert read_texts("a.csv", content) == ['a "b", c\n\n next', " d\n\ne"]
    assert read_texts("aligned.csv", "id,   text\n1,    a\n100,  b\n") == ["a", "b"]


def test_zstd_frames_with_a_long_window_are_read(read_texts):
    def compress_stream(content):  # Without a known size, the frame's header requests the full window.
        compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
        return compressor.compress(content) + compressor.flush()

    assert read_texts("a.jsonl.zst", compress_stream(LINES.encode()) * 2) == TEXTS * 2


def test_reading_stops_at_max_documents(read_texts):
    content = '{"problem": null, "solution": " "}\n' + LINES + "not read"
    assert read_texts("a.jsonl", content, fields="solution", max_documents=2) == ["007\u2028", "1.50"]


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("a.jsonl", LINES, "problme", "line 1 has no field 'problme'.*Did you mean 'problem'"),
        ("a.jsonl", LINES[:-8], "", "line 2 is truncated"),
        ("a.jsonl", gzip.compress(LINES.encode()), "", "line 1 is not UTF-8.*add the extension .gz"),
        ("a.jsonl", '["a"]', "", "line 1 is not a JSON object"),
        ("a.jsonl", '{"body": "a"}', "", "Set data.fields.*body"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "", "more than one field 'text'"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "", "more than one field 'text'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "", "surrogate"),
        ("a.jsonl", "\n", "", "contains no text"),
        ("a.json", "[ ]", "", "contains no text"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "", "line 4 is truncated or is not JSON"),
        ("a.json", '["a"]\n["b"]', "", "line 2: extra data after the end"),
        ("a.csv", TABLE.replace("\u2028", "").encode("latin-1"), "", "line 3 is not UTF-8"),
        ("a.csv", TABLE + "a,b,c\n", "", "line 5 has 3 cells but the header has 2"),
        ("a.csv", TABLE + "a\n", "", "line 5 has 1 cells"),
        ("a.tsv", 'text\n"Stop," she said.\n', "", "line 2: .*must be quoted"),
        ("a.csv", "A title\nid;body\n1;a\n", "", r"no header with text.*\['id', 'body'\]"),
        ("a.csv", "type,body\ntext,a\ncode,b\n", "", r"no header with text.*\['type', 'body'\]"),
        ("a.txt", b"one\n\ntw\xf6\n", "", "line 3 is not UTF-8"),
        ("a.txt", bytes(16), "", "line 1 is not UTF-8"),
        ("a.xlsx", b"PK", "", "is a .xlsx file"),
    ],
)
def test_invalid_file_error_names_the_cause(read_texts, name, content, fields, message):
    with pytest.raises(UserError, match=message):
        read_texts(name, content, fields=fields)


@pytest.mark.parametrize(
    ("name", "template"),
    [("a.jsonl", '{{"text": "{}"}}'), ("a.json", '["{}"]'), ("a.csv", "text\n{}"), ("a.txt", "{}")],
)
def test_long_record_is_read_and_decompression_bomb_raises(read_texts, name, template):
    assert read_texts(name, template.format(book := "word " * 10**6)) == [book]
    start, end = template.format("\0").encode().split(b"\0")
    oversized_content = gzip.compress(start) + gzip.compress(b"a" * 2**24, 1) * 256 + gzip.compress(end)
    with pytest.raises(UserError, match=f"a.*, line [12] starts a record of over {records.MAX_CHARACTERS:,}"):
        read_texts(f"{name}.gz", oversized_content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_depth_is_limited(read_texts, name):
    def make_nested_json(depth):
        return ("[{}]" if name == "a.json" else "{}").format('{"text": "a", "x": ' + "[" * depth + "]" * depth + "}")

    assert read_texts(name, make_nested_json(99)) == ["a"]
    for depth in (100, 10**6):
        with pytest.raises(UserError, match="line 1 is nested over 100"):
            read_texts(name, make_nested_json(depth))


def test_questions_are_read_from_compressed_csv(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b'Term 1\nQuestion;Options;Answer\nWhich?;"[7, ""x""]";B\n;;\n'))
    [source] = read_question_sources(DataConfig(path=str(tmp_path)))
    assert source.questions == [([{"role": "user", "content": "Which?"}], ["B"])]
    assert read_multiple_choice(str(tmp_path), 0) == [("Which?", ["7", "x"], "B", "")]


def test_prepared_tfds_dataset_is_read_without_tensorflow_or_custom_code(tmp_path, monkeypatch):
    tiny.write_tfds(tmp_path, TEXTS)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    assert read_corpus(DataConfig(path="tfds:notes")).texts == TEXTS
    assert read_corpus(DataConfig(path="tfds:notes:1.0.0", fields="meta.number", split="train[1:]")).texts == ["1"]
    assert not importlib.util.find_spec("tensorflow")
    with pytest.raises(UserError, match="tfds:other is not on disk"):
        read_corpus(DataConfig(path="tfds:other"))
    with pytest.raises(UserError, match=r"Check data\.split"):
        read_corpus(DataConfig(path="tfds:notes", split="test"))
    features = tmp_path / "notes/1.0.0/features.json"
    features.write_text(features.read_text().replace("tensorflow_datasets.core.features.text_feature", "custom_module"))
    with pytest.raises(UserError, match="Dataset code is never executed"):
        read_corpus(DataConfig(path="tfds:notes"))


def test_tfds_source_without_the_library_names_the_python_versions(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match=r"tfds:notes needs tensorflow-datasets.*Python 3\.12 to 3\.14"):
        read_corpus(DataConfig(path="tfds:notes"))


def test_sample_corpus_has_200_distinct_problems():
    assert len({text.split("\n\n")[0] for text in tiny.TEXTS}) >= 200
