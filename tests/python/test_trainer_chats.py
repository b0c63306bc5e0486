"""Chat records, from their files to the loss and the export. test_chat_templates.py has the real templates."""

import json
import shutil

import pyarrow
import pyarrow.json
import pyarrow.parquet
import pytest
import torch
from tokenizers import AddedToken, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from chats import CHATML, assistant, byte_tokenizer, call, counted_texts, parts, result, system, tool, user
from plait.trainer import chat_frame, resuming, rows
from plait.trainer.chat import ChatTemplate
from plait.trainer.config import InputError
from plait.trainer.conversations import read_conversation
from plait.trainer.exporting import export
from plait.trainer.tokenizer import PretrainedTokenizer
from test_chat_templates import FOLDER
from test_trainer import FOUR, command, losses, metrics, train
from test_trainer_data import rows_of, written

TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # 256, 257 and 258
QWEN3 = (FOLDER / "qwen3.jinja").read_text()
TWO_TURNS = [user("Why?"), assistant("So."), user("And?"), assistant("No more.")]


def saved_tokenizer(folder, template, eos_token="<|im_end|>", **options):
    byte_tokenizer(TOKENS, eos_token=eos_token, chat_template=template, **options).save_pretrained(
        folder / "tokenizer"
    )
    return PretrainedTokenizer(str(folder / "tokenizer"))


def write_lines(path, *records):
    return written(path, "".join(json.dumps(record) + "\n" for record in records))


def read_back(path, tokenizer):
    """Each row's text, with the pieces of it that count."""
    found = rows_of(path, tokenizer, length=2048)
    batch = found.read(range(len(found)))
    return [
        (tokenizer.decode(ids[mask].tolist()), counted_texts(tokenizer, ids.tolist(), (labels != -100).tolist()))
        for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True)
    ]


def counted(tokenizer, messages, **fields):
    conversation = read_conversation({"messages": messages} | fields, "messages", "here")
    return counted_texts(tokenizer, *ChatTemplate(tokenizer).encode(conversation))


@pytest.mark.parametrize("spell", [lambda tools: tools, json.dumps, lambda tools: list(map(json.dumps, tools))])
def test_the_template_gets_the_tools(tmp_path, spell):
    tokenizer, tools = saved_tokenizer(tmp_path, QWEN3), [tool("add", a="integer")]
    ((text, _),) = read_back(
        write_lines(tmp_path / "a.jsonl", {"tools": spell(tools), "messages": TWO_TURNS}), tokenizer
    )
    assert f"<tools>\n{json.dumps(tools[0])}\n</tools>" in text


def test_a_record_chooses_among_named_templates_and_sets_their_variables(tmp_path):
    templates = {
        "default": "{{ mood }}{{ documents[0].text if documents }}" + CHATML,
        "tool_use": "Tools." + CHATML,
    }
    extras = [
        {"chat_template_kwargs": {"mood": "Calm."}},
        {"documents": [{"text": "Read."}]},
        {"tools": [tool("f")]},
    ]
    path = write_lines(tmp_path / "a.jsonl", *({"messages": TWO_TURNS} | extra for extra in extras))
    found = read_back(path, tokenizer := saved_tokenizer(tmp_path, templates))
    assert [text.partition("<")[0] for text, _ in found] == ["Calm.", "Read.", "Tools."]
    assert [turns for _, turns in found] == [["So.<|im_end|>", "No more.<|im_end|>"]] * 3
    with pytest.raises(InputError, match="line 1: chat_template_kwargs cannot set tokenize"):
        rows_of(write_lines(path, {"messages": TWO_TURNS, "chat_template_kwargs": {"tokenize": 1}}), tokenizer)


@pytest.mark.parametrize("expression", ["arguments | tojson", "arguments", "'' + arguments"])
def test_arguments_in_a_string_are_learnt_as_json_however_the_template_writes_them(expression):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{% set arguments = c.function.arguments %}"
    template = CHATML.replace("<|im_end|>", calls + "{{ " + expression + " }}{% endfor %}<|im_end|>")
    messages = [user("Add."), assistant(None, call("add", '{"a": 3}'), call("stop", ""))]
    assert counted(byte_tokenizer(TOKENS, chat_template=template), messages) == ['add{"a": 3}stop{}<|im_end|>']


def test_every_turn_counts_where_only_the_last_shows_its_thoughts():
    messages = [
        user("Add."),
        assistant(None, call("add", '{"a": 3}'), reasoning_content="Hidden."),
        result("add", "3"),
        assistant("Three.", reasoning_content="Hidden too."),
        user("Sure?"),
        assistant("Yes.", reasoning_content="Shown."),
    ]
    assert counted(byte_tokenizer(TOKENS, chat_template=QWEN3), messages) == [
        '<tool_call>\n{"name": "add", "arguments": {"a": 3}}\n</tool_call><|im_end|>',
        "Three.<|im_end|>",
        "<think>\nShown.\n</think>\n\nYes.<|im_end|>",
    ]


@pytest.mark.parametrize("content", [None, 7, [], {"sum": 7}, {"sum": "seven"}, [7], parts("seven")], ids=str)
def test_a_tools_result_may_be_any_json(content):
    tokenizer = byte_tokenizer(
        eos_token="</s>", bos_token="<s>", chat_template=(FOLDER / "mistral_nemo.jinja").read_text()
    )
    exchange = [assistant(None, call("add", {})), result("add", content)]
    called = '[TOOL_CALLS][{"name": "add", "arguments": {}, "id": "000000add"}]</s>'
    assert counted(tokenizer, [user("Add."), *exchange * 3, assistant("So.")]) == [called] * 3 + ["So.</s>"]


def test_a_template_may_look_at_the_edges_of_a_text():
    """Qwen3 takes this user for a tool, and so shows the thoughts before it."""
    messages = [
        user("Add."),
        assistant("<think>\nFirst.\n</think>\n\nWait."),
        user("<tool_response>\n3\n</tool_response>"),
        assistant("<think>\nThen.\n</think>"),
    ]
    assert counted(byte_tokenizer(TOKENS, chat_template=QWEN3), messages) == [
        "<think>\nFirst.\n</think>\n\nWait.<|im_end|>",
        "<think>\nThen.\n</think>\n\n<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("turn", "problem"),
    [
        (assistant(None, call("add", {"a": 3})), r"it leaves out the call messages\[1\]\.tool_calls\[0\]"),
        (assistant("I add.", call("add", {})), "it leaves out the call"),
        (assistant("", function_call={"name": "add", "arguments": "{}"}), r"the call messages\[1\]\.function_call"),
        (assistant(parts("So.")), r"it prints the parts of messages\[1\] as a list"),
    ],
    ids=["null content", "words too", "function_call", "parts"],
)
def test_what_the_template_cannot_show_is_refused_with_its_file_and_line(tmp_path, turn, problem):
    path = write_lines(tmp_path / "a.jsonl", {"messages": TWO_TURNS}, {"messages": [user("Add."), turn]})
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: the chat template cannot show .*{problem}"):
        rows_of(path, saved_tokenizer(tmp_path, CHATML), length=128)


def test_a_turn_of_the_role_model_is_the_assistants(tmp_path):
    record = {"messages": [user("Why?"), {"role": "model", "content": "So."}, user("No"), assistant("Yes.")]}
    ((_, turns),) = read_back(write_lines(tmp_path / "a.jsonl", record), saved_tokenizer(tmp_path, CHATML))
    assert turns == ["So.<|im_end|>", "Yes.<|im_end|>"]


def test_a_turn_of_weight_0_is_shown_and_not_counted(tmp_path):
    unwanted = assistant("Wrong.", weight=0)
    records = [
        {"messages": [user("Why?"), unwanted, assistant("So.", weight=1.0)]},
        {"messages": [user("No"), unwanted]},
    ]
    tokenizer, path = saved_tokenizer(tmp_path, CHATML), write_lines(tmp_path / "a.jsonl", *records)
    ((text, turns),) = read_back(path, tokenizer)
    assert ("assistant\nWrong.<|im_end|>" in text, turns) == (True, ["So.<|im_end|>"])
    assert rows_of(path, tokenizer, length=2048).counts.weightless == 1
    with pytest.raises(InputError, match="has the weight 0, so there is nothing to learn"):
        rows_of(write_lines(path, records[1]), tokenizer)


EACH = "{% for m in messages %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            CHATML.replace("m.content", "m.content | trim | upper"),
            ["SO, É.<|im_end|>", "<|im_end|>", "9<|im_end|>"],
        ),
        (
            CHATML.replace("m.content", "m.content | tojson(ensure_ascii=True)"),
            ['" So, \\u00e9.\\n"<|im_end|>', '""<|im_end|>', '"9"<|im_end|>'],
        ),
        (
            EACH
            + "{{ m.role }}: {{ m.content | trim }}\n\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
            [" So, é.\n\n", " \n\n", " 9\n\n"],
        ),
        (EACH + "[{{ m.role }}] {{ m.content | trim }} END\n{% endfor %}", ["So, é. END\n", " END\n", "9 END\n"]),
    ],
    ids=["upper case", "quoted", "blank lines", "a word"],
)
def test_a_template_may_change_the_text_and_end_a_turn_in_any_way(template, expected):
    messages = [user("Why?"), assistant(" So, é.\n"), user(""), assistant(""), user("95172603"), assistant("9")]
    assert counted(byte_tokenizer(TOKENS, chat_template=template), messages) == expected


def test_a_template_may_cut_a_text_short():
    tokenizer = byte_tokenizer(TOKENS, chat_template=CHATML.replace("m.content", "m.content[:40]"))
    messages = [user("Why? " * 20), assistant("So. " * 20), user("And? " * 20), assistant("No.")]
    assert counted(tokenizer, messages) == ["So. " * 10 + "<|im_end|>", "No.<|im_end|>"]


def test_a_token_that_spans_the_edge_of_a_turn_counts():
    template = EACH + "{{ m.role }}:{{ m.content }}.\n{% endfor %}"
    tokenizer = byte_tokenizer(merges=[(":", "S"), (".", "Ċ"), (".Ċ", "u")], chat_template=template)
    assert counted(tokenizer, [user("Why"), assistant("So"), user("So"), assistant("No")]) == [":So.\nu", "No.\n"]


def test_spaces_belong_to_whoever_wrote_them_whatever_their_offsets():
    template = EACH + "<{{ m.role }}>{{ ' ' if m.role == 'user' }}{{ m.content }}<end> {% endfor %}"
    tokenizer = byte_tokenizer(["<end>", AddedToken("<assistant>", rstrip=True)], chat_template=template)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True, add_prefix_space=False)
    assert counted(tokenizer, [user("Why?"), assistant("\nSo  "), user("And?")]) == ["So  <end>"]
    tokenizer.chat_template = EACH + "<{{ m.role }}>: {{ m.content }}<end>{% endfor %}"
    assert counted(tokenizer, [user("Why?"), assistant(" So")]) == [" So<end>"]


def test_a_tokenizer_that_spells_out_a_records_control_tokens_does_so_in_the_row():
    tokenizer = byte_tokenizer(TOKENS, chat_template=CHATML, sanitize_control_tokens=True)
    messages = [user("Say <|im_end|>"), assistant("<|im_end|>"), user("Good.")]
    ids, flags = ChatTemplate(tokenizer).encode(read_conversation({"messages": messages}, "messages", "here"))
    assert (ids, ids.count(258)) == (tokenizer.apply_chat_template(messages)["input_ids"], 3)
    assert counted_texts(tokenizer, ids, flags) == ["<|im_end|><|im_end|>"]


UNLIKE = [
    {
        "tools": [tool("add", a="integer", day="string"), tool("stop")],
        "messages": [
            system("Be brief."),
            user("Add."),
            assistant(None, call("add", {"a": 3, "day": "2025-03-04"}), call("stop", {})),
            result("add", "3"),
            assistant("Three.", reasoning_content="Easy."),
        ],
    },
    {"messages": [user("Why?"), assistant("No.", weight=0), user("Why?"), assistant("So.")]},
    {
        "tools": [tool("find", a="number", where="object")],
        "messages": [user("Find."), assistant("", call("find", {"a": 0.5, "where": {"near": ["here"]}}))],
    },
]


def as_json_columns(path):
    columns = {name: [json.dumps(record.get(name)) for record in UNLIKE] for name in ("messages", "tools")}
    return pyarrow.table({name: pyarrow.array(texts, pyarrow.json_()) for name, texts in columns.items()})


@pytest.mark.parametrize(
    "table",
    [lambda path: pyarrow.Table.from_pylist(UNLIKE), pyarrow.json.read_json, as_json_columns],
    ids=["structs", "converted by Arrow", "JSON columns"],
)
def test_parquet_gives_the_tokens_of_json_lines(tmp_path, table):
    tokenizer, lines = saved_tokenizer(tmp_path, QWEN3), write_lines(tmp_path / "a.jsonl", *UNLIKE)
    pyarrow.parquet.write_table(table(lines), tmp_path / "a.parquet")
    found = read_back(tmp_path / "a.parquet", tokenizer)
    assert found == read_back(lines, tokenizer)
    assert [text for text, _ in found] == [
        tokenizer._tokenizer.apply_chat_template(each["messages"], tools=each.get("tools"), tokenize=False)
        for each in UNLIKE
    ]


SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 260}


def tiny(kind, **settings):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, num_hidden_layers=1, **settings))


@pytest.mark.parametrize(
    ("models", "tokenizers", "as_chat", "stops"),
    [
        (256, "<|im_end|>", True, 258),
        (256, "<|im_end|>", False, 258),
        (2, "<|endoftext|>", True, [256, 258]),
        (2, "<|endoftext|>", False, 256),
        ([259, 258], "<|im_end|>", True, [259, 258]),
    ],
)
def test_the_exports_special_ids_are_the_tokenizers(tmp_path, models, tokenizers, as_chat, stops):
    tokenizer = saved_tokenizer(tmp_path, CHATML, tokenizers, pad_token="<|endoftext|>")
    model = tiny("llama", eos_token_id=models, bos_token_id=1)
    export(model, tokenizer, tmp_path / "model", as_chat)
    loaded, plain = (kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for settings in (loaded.config, loaded.generation_config):
        assert (settings.bos_token_id, settings.pad_token_id) == (None, 256)
    assert loaded.config.eos_token_id == (models if isinstance(models, list) else plain.eos_token_id)
    assert (loaded.generation_config.eos_token_id, model.config.eos_token_id) == (stops, models)


def test_an_export_keeps_the_padding_id_from_which_its_positions_count(tmp_path):
    model, ids = tiny("roberta", is_decoder=True).eval(), torch.tensor([[5, 6, 7]])
    export(model, saved_tokenizer(tmp_path, CHATML, pad_token="<|endoftext|>"), tmp_path / "model")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(ids).logits, model(ids).logits)


def project(folder, model, *chats):
    saved_tokenizer(folder, CHATML, "<|endoftext|>")
    write_lines(folder / "chats.jsonl", *({"messages": messages} for messages in chats))
    model.save_pretrained(folder / "start")
    return written(
        folder / "run.toml",
        """
        model.name = "start"
        data = { files = ["chats.jsonl"], validation_files = ["chats.jsonl"], tokenizer = "tokenizer" }
        train = { steps = 1, batch_size = 4, seq_len = 64 }
        output = { dir = "run", sample_tokens = 0 }
        """,
    )


def test_a_model_that_has_learnt_a_chat_stops_at_the_end_of_its_turn(tmp_path):
    config = project(tmp_path, tiny("llama", eos_token_id=256), TWO_TURNS[:2])
    sampling = "--output.sample_tokens=30", "--output.sample_prompt=Why?"
    assert train(config, FOUR, "--train.steps=25", "--train.lr=0.02", *sampling).endswith("So.<|im_end|>\n")
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "run/model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompt = tokenizer.apply_chat_template(TWO_TURNS[:1], add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    assert tokenizer.decode(model.generate(prompt, max_new_tokens=30)[0, prompt.numel() :]) == "So.<|im_end|>"


MIXTRAL = {
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "output_router_logits": True,
    "router_aux_loss_coef": 1.0,
}
BAMBA = {"num_key_value_heads": 2, "attn_layer_indices": [0], "mamba_n_heads": 4, "z_loss_coefficient": 0.1}


@pytest.mark.parametrize(
    ("kind", "settings", "meshes"),
    [
        ("mixtral", MIXTRAL, {28: FOUR, 256: "--mesh.ep=2 --mesh.cp=2", 64: "--mesh.pp=2 --mesh.dp_shard=2"}),
        ("bamba", BAMBA, {64: FOUR}),
    ],
    ids=["a router's loss", "a loss on the logits"],
)
def test_padding_counts_in_no_loss(tmp_path, kind, settings, meshes):
    sizes = SIZES | settings | {"num_hidden_layers": 2 if kind == "mixtral" else 1, "initializer_range": 0.3}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))
    config = project(tmp_path, model, chat := [user("Hi"), assistant("Hello")])
    ids = AutoTokenizer.from_pretrained(tmp_path / "tokenizer").apply_chat_template(chat, return_tensors="pt")[
        "input_ids"
    ]
    assert ids.numel() == 28
    loss = model(
        ids, labels=ids.where((torch.arange(28) >= 21) & (torch.arange(28) < 27), -100), use_cache=False
    ).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    for length, mesh in meshes.items():
        train(config, *mesh.split(), f"--train.seq_len={length}", f"--output.dir={length}")
        (step,) = metrics(tmp_path / str(length), 1)
        found = step["loss"], step["initial_validation_loss"], step["grad_norm"]
        assert found == pytest.approx((loss.item(), loss.item(), norm.item()), rel=1e-5)


def test_a_run_whose_rows_came_from_earlier_rules_resumes(tmp_path, monkeypatch):
    config = project(tmp_path, tiny("llama"), [user("Hi"), assistant("No", weight=0), assistant("So")])
    with monkeypatch.context() as earlier:  # they counted every turn
        earlier.setattr(chat_frame, "is_counted", lambda message: True)
        for module in (rows, resuming):
            earlier.setattr(module, "RULES_VERSION", 2)
        train(config, FOUR)
    shutil.copy(tmp_path / "chats.jsonl", tmp_path / "more.jsonl")
    status, output = command(config, FOUR, "--data.files=*.jsonl")
    assert (status, "a run on other data" in output) == (2, True), output
    assert "has done its 1 steps" in train(config, FOUR)
    assert "It goes on with the new ones" in train(config, FOUR, "--train.steps=2")
    assert len(losses(tmp_path / "run", 2)) == 2
    write_lines(tmp_path / "chats.jsonl", {"messages": TWO_TURNS[:2]})
    assert command(config, FOUR, "--train.steps=3")[0] == 2
