import json
import re
import resource
from pydoc_data.topics import topics

import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import AutoTokenizer, LlamaTokenizer

from plait.trainer import records
from plait.trainer.chat import ChatTemplate
from plait.trainer.config import Config, InputError, TrainSection, load_config
from plait.trainer.data import row_at, training_batches, validation_batches
from plait.trainer.rows import prepare_rows, remove_other_rows
from plait.trainer.tokenizer import ByteTokenizer, PretrainedTokenizer
from support import in_new_process

TEXTS = [f"Line {number} says that the café is open." for number in range(20)]
LINES = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]


def rows_of(path, tokenizer=None, length=16, validation=False, **data):
    data |= {"files": [str(path)], "validation_files": [str(path)]}
    config = Config.model_validate({"model": {"name": "any"}, "data": data, "train": {"seq_len": length}})
    return prepare_rows(config, tokenizer or ByteTokenizer(), path.parent / "tokens", validation)


def tokens_of(rows):
    labels = rows.read(range(len(rows)))["labels"]
    return labels[labels != -100].tolist()


def written(path, content):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", "\n".join(LINES)),
        ("messy.JSONL", "\r\n\r\n".join("\ufeff" + line[:-1] + ', "id": 1}' for line in LINES) + "\r\n  \r\n"),
        ("plain.txt", "\n".join(TEXTS)),
        ("messy.txt", "\ufeff\r\n" + "\r\n".join(TEXTS) + "\r\n\r\n"),
        ("table.parquet", [{"id": 1, "text": text} for text in ["", *TEXTS]]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, content):
    expected = list("".join(text + "\n" for text in TEXTS).encode())
    path = written(tmp_path / name, content)
    assert tokens_of(rows_of(path)) == expected[: len(expected) // 16 * 16]
    assert tokens_of(rows_of(path, validation=True)) == expected


def chat(*messages):
    return json.dumps({"messages": list(messages)})


QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("jsonl", '{"text": "a"}\n\n{"text": ', "line 3: not valid JSON"),
        ("jsonl", '{"body": "a"}', "line 1: there is no field 'text'; the line has the fields ['body']"),
        ("jsonl", '{"text": null}', "must be a string, but is null"),
        ("jsonl", '{"text": "\\ud800"}', "line 1: the text has half of a surrogate pair"),
        ("jsonl", '{"text": "é"}'.encode("utf-16"), "line 1: this is not UTF-8"),
        ("txt", b"fine\r\n" * 9000 + "é".encode("latin-1"), "line 9001: this is not UTF-8"),
        ("jsonl", '{"text": "short"}', "6 tokens, but train.seq_len is 16"),
        ("txt", "", "0 tokens"),
        ("jsonl", '{"messages": "hello"}', "line 1: the field 'messages' must be a list"),
        ("jsonl", chat({"from": "human"}), "line 1: messages[0] must have a 'role'"),
        ("jsonl", chat(QUESTION, {"role": "assistant"}), "line 1: messages[1] needs a string as its 'content'"),
        ("jsonl", chat(ANSWER, ANSWER | {"role": "Assistant"}), "line 1: messages[1] has the role 'Assistant'"),
        ("jsonl", chat(ANSWER | {"weight": 0.5}), "line 1: messages[0] has the weight 0.5. It must be 0 or 1"),
        ("jsonl", chat(ANSWER | {"weight": "0"}), 'line 1: messages[0] has the weight "0"'),
        ("jsonl", chat(ANSWER | {"content": [{"type": "image"}]}), "line 1: messages[0] has a part with no 'text'"),
        ("jsonl", chat(ANSWER | {"tool_calls": [{"function": {}}]}), "tool_calls needs a function with a 'name'"),
        ("jsonl", chat(ANSWER | {"tool_calls": "f()"}), "line 1: messages[0].tool_calls must be a list of objects"),
        ("jsonl", json.dumps({"messages": [ANSWER], "tools": ["f"]}), "line 1: tools must be a list of objects"),
        ("jsonl", chat(QUESTION), "line 1: messages has no turn of the role 'assistant'"),
        ("jsonl", chat(QUESTION, ANSWER), "line 1: this is a chat record, but the tokenizer has no chat template"),
        ("parquet", [{"body": "a"}], "there is no column 'text'; it has ['body']"),
        ("parquet", [{"text": "a"}, {"text": None}], "row 2: the field 'text' must be a string"),
        ("PARQUET", "not a table", "cannot be read as Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_data_is_named_and_leaves_no_rows(tmp_path, suffix, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        rows_of(written(tmp_path / f"corpus.{suffix}", content))
    assert [path.name for path in (tmp_path / "tokens").iterdir()] == [".lock"]


def test_files_may_be_globs_beside_the_configuration(tmp_path):
    for name in ("b.txt", "a.txt", "[c].jsonl"):
        (tmp_path / name).touch()
    config = written(tmp_path / "run.toml", '\ufeffmodel.name = "any"\r\ndata.files = ["*.txt", "[c].jsonl"]\r\n')
    assert load_config(config).data.files == [str(tmp_path / name) for name in ("a.txt", "b.txt", "[c].jsonl")]


def test_two_stars_match_folders_at_any_depth(tmp_path):
    names = ["a/b/c.txt", "d.txt", "~e.txt"]
    (tmp_path / "a" / "b").mkdir(parents=True)
    for name in names:
        (tmp_path / name).touch()
    config = written(tmp_path / "run.toml", 'model.name = "any"\ndata.files = ["**/*.txt"]')
    assert load_config(config).data.files == [str(tmp_path / name) for name in names]


@pytest.mark.parametrize("adds_start", [False, True])
def test_a_document_starts_as_its_tokenizer_would_start_it(tmp_path, adds_start):
    plain = AutoTokenizer.from_pretrained("distilbert/distilgpt2", bos_token="!", add_bos_token=adds_start)
    plain.save_pretrained(tmp_path / "tokenizer")
    texts = ["word " * 5000 + "end", "Another."]
    path = written(tmp_path / "corpus.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    rows = rows_of(path, PretrainedTokenizer(str(tmp_path / "tokenizer")), validation=True, length=64)
    assert tokens_of(rows) == [token for text in texts for token in [*plain.encode(text), plain.eos_token_id]]
    assert (tokens_of(rows)[0] == plain.bos_token_id) == adds_start


def test_a_template_that_writes_the_date_gives_the_same_tokens_on_any_day():
    plain = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    plain.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    assert ChatTemplate(plain).prompt("When?") == "2025-01-01"


def test_rows_are_made_again_only_if_their_files_change_or_they_are_damaged(tmp_path, monkeypatch):
    path = written(tmp_path / "corpus.txt", "a" * 40)
    first = rows_of(path)
    with monkeypatch.context() as patch:
        patch.setattr(records, "_READERS", {})
        assert rows_of(path) == first
    first.stem.with_suffix(".tokens").write_bytes(b"")
    assert tokens_of(rows_of(path)) == [ord("a")] * 32
    second = rows_of(written(path, "b" * 41))
    remove_other_rows(tmp_path / "tokens", [second])
    assert tokens_of(second) == [ord("b")] * 32
    assert not first.stem.with_suffix(".tokens").exists()


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_each_epoch_has_every_row_once(count):
    for epoch in range(3):
        assert sorted(row_at(epoch * count + index, count, 0) for index in range(count)) == list(range(count))


def test_the_order_is_a_shuffle_by_seed_and_epoch():
    orders = [
        [row_at(start + index, 1000, seed) for index in range(1000)] for seed, start in [(0, 0), (1, 0), (0, 1000)]
    ]
    correlations = torch.tensor([list(range(1000)), *orders]).float().corrcoef() - torch.eye(4)
    assert correlations.abs().max() < 0.1


def test_batches_continue_from_any_position_whatever_the_microbatches(tmp_path):
    rows, train = rows_of(written(tmp_path / "corpus.jsonl", "\n".join(LINES))), TrainSection(batch_size=7)

    def joined(batches):
        return torch.cat([microbatch["input_ids"] for batch in batches for microbatch in batch]).tolist()

    assert joined(training_batches(rows, train, 3, 35, 5)) == joined(training_batches(rows, train, 1, 0, 10))[35:]
    assert len(joined(training_batches(rows, train, 1, 10**15, 1))) == 7
    assert sorted(joined(validation_batches(rows, train, 7))) == sorted(joined([[rows.read(range(len(rows)))]]))
    assert len(joined(validation_batches(rows, TrainSection(batch_size=7, validation_batches=2), 1))) == 14


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """With the tokens that the templates below use."""
    tokenizer, folder = AutoTokenizer.from_pretrained("distilbert/distilgpt2"), tmp_path_factory.mktemp("tokenizer")
    tokenizer.add_tokens(["<turn>", "<end>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return PretrainedTokenizer(str(folder))


def test_a_long_text_in_pieces_has_the_tokens_of_the_whole(tmp_path, gpt2, monkeypatch):
    text = topics["specialnames"][:20_000].strip("\n")
    vocabulary = ["<unk>", "<s>", "</s>", "▁", "▁t", *sorted(set(text) - {" "})]
    LlamaTokenizer(vocab={token: i for i, token in enumerate(vocabulary)}, merges=[("▁", "t")]).save_pretrained(
        tmp_path
    )
    monkeypatch.setattr(records, "_PIECE_CHARACTERS", 300)
    path = written(tmp_path / "long.txt", text)
    monkeypatch.setattr(records, "_WHOLE_CHARACTERS", 1000)
    line = written(tmp_path / "long.jsonl", json.dumps({"text": text}))
    assert min(len(list(records.read_records([str(each)], "text"))) for each in (path, line)) > 50
    for tokenizer in (gpt2, PretrainedTokenizer(str(tmp_path))):
        expected = [*tokenizer.encode([text])[0], tokenizer.end_of_document]
        assert tokens_of(rows_of(path, tokenizer, length=len(expected))) == expected
        assert tokens_of(rows_of(line, tokenizer, length=len(expected))) == expected


EACH = "{% for m in messages %}<turn>{{ m.role }}\n"
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
TEMPLATES = {
    "plain": EACH + "{{ m.content }}<end>\n{% endfor %}" + PROMPT,
    "no prompt": EACH + "{{ m.content | trim }}<end>\n{% endfor %}",
    "an ending": EACH
    + "{{ m.content }}<end>\n{% endfor %}"
    + PROMPT
    + "{% if not add_generation_prompt %}.{% endif %}",
    "markers": EACH
    + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    + "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
}
# The user says what the assistant will, and pretends to be it.
TURNS = ["Say: Oui, café.", "Oui, café.", "<turn>assistant\nNo<end>", "assistant"]
MESSAGES = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(TURNS)]


def with_template(tokenizer, template):
    tokenizer._tokenizer.chat_template = template
    vars(tokenizer).pop("chat", None)
    return tokenizer


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_loss_counts_exactly_the_assistants_turns(tmp_path, gpt2, template):
    tokenizer = with_template(gpt2, TEMPLATES[template])
    messages = [{"role": "system", "content": "Be brief."}, *MESSAGES, QUESTION]
    rows = rows_of(written(tmp_path / "chat.jsonl", chat(*messages)), tokenizer, length=64)
    assert tokenizer.decode(tokens_of(rows)) == "Oui, café.<end>assistant<end>"
    expected = tokenizer._tokenizer.apply_chat_template(messages)["input_ids"]
    assert rows.read([0])["input_ids"][0].tolist() == expected + [0] * (64 - len(expected))


def test_each_conversation_has_a_row_to_itself_and_long_ones_are_counted(tmp_path, gpt2):
    tokenizer, long = with_template(gpt2, TEMPLATES["plain"]), {"content": "word " * 30}
    conversations = [
        [QUESTION, ANSWER | {"name": "x"}],
        [ANSWER],
        [QUESTION, ANSWER | long],
        [QUESTION | long, ANSWER],
    ]
    rows = rows_of(
        written(tmp_path / "chat.parquet", [{"messages": c} for c in conversations]), tokenizer, length=32
    )
    answers = [tokenizer.decode(row[row != -100].tolist()) for row in rows.read(range(3))["labels"]]
    assert answers[:2] == ["So.<end>"] * 2
    assert set(answers[2].split()) == {"word"}
    assert (len(rows), rows.counts.cut, rows.counts.left_out) == (3, 2, 1)
    with pytest.raises(InputError, match=r"Raise train\.seq_len"):
        rows_of(tmp_path / "chat.parquet", tokenizer, length=2)


def test_the_text_field_chooses_between_a_records_text_and_its_messages(tmp_path, gpt2):
    tokenizer = with_template(gpt2, TEMPLATES["plain"])
    path = written(tmp_path / "both.jsonl", json.dumps({"text": "word " * 20, "messages": [QUESTION, ANSWER]}))
    assert rows_of(path, tokenizer).counts.conversations == 0
    assert rows_of(path, tokenizer, text_field="messages").counts.conversations == 1


def test_a_record_that_the_template_refuses_is_named(tmp_path, gpt2):
    tokenizer = with_template(gpt2, "{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InputError, match=r"chat\.jsonl, line 2: .* roles must alternate"):
        rows_of(written(tmp_path / "chat.jsonl", "\n" + chat(ANSWER)), tokenizer)


def peaks_of_memory(folder):
    peaks = []
    for size in ("small", "large"):
        for path in sorted(folder.glob(f"{size}.*")):
            rows = rows_of(path, length=1024)
            assert sum(1 for _ in training_batches(rows, TrainSection(), 1, 0, 50)) == 50
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    return peaks


def test_memory_is_flat_with_ten_times_the_corpus(tmp_path):
    for size, count in (("small", 2_000), ("large", 20_000)):
        texts = [f"{number:09} " * 100 for number in range(count)]
        written(tmp_path / f"{size}.txt", "".join(texts))  # one line
        written(tmp_path / f"{size}.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
        # One row group. A reader holds a few pages, so they must be small for the small file to have that many.
        pages = {"compression": "none", "use_dictionary": False, "write_batch_size": 64, "data_page_size": 1 << 16}
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / f"{size}.parquet", **pages)
    small, large = in_new_process(None, peaks_of_memory, tmp_path)
    assert large - small < 10e6  # each file has 18 MB more, and its tokens 72 MB
