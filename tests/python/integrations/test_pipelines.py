"""transformers' `pipeline` and `generate` on a split model."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, pipeline

import plait
from support import assert_same, llama

PROMPTS = ["w5 w9 w2", "w7 w3 w3 w8 w4"]
GREEDY = {"max_new_tokens": 3, "do_sample": False, "batch_size": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    llama(1, use_cache=True, pad_token_id=0, initializer_range=0.3).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def expected(saved):
    return pipeline("text-generation", saved, device="cpu")(PROMPTS, **GREEDY)


@pytest.mark.parametrize("options", [{}, {"device": 0}, {"device": "plait"}, {"device_map": "auto"}], ids=str)
def test_a_pipeline_splits_a_model_that_it_loads(saved, expected, options):
    generator = pipeline("text-generation", saved, **options)
    assert plait.sharding_of(generator.model.lm_head.weight).tiles == (4, 1)
    assert generator(PROMPTS, **GREEDY) == expected


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"device": -1}, {"device_map": "cpu"}], ids=str)
def test_a_pipeline_may_be_asked_for_the_cpu(saved, options):
    generator = pipeline("text-generation", saved, **options)
    assert generator.device.type == generator.model.device.type == "cpu"


def test_a_pipeline_keeps_a_model_on_its_mesh(saved, expected):
    model = plait.parallelize(AutoModelForCausalLM.from_pretrained(saved), plait.make_mesh(dp=2, tp=2))
    before = [plait.sharding_of(parameter) for parameter in model.model.layers[0].mlp.parameters()]
    assert pipeline("text-generation", model, tokenizer=saved)(PROMPTS, **GREEDY) == expected
    assert [plait.sharding_of(parameter) for parameter in model.model.layers[0].mlp.parameters()] == before


def test_an_assistant_is_split_too(saved):
    generator = pipeline("text-generation", saved, assistant_model=saved)
    assert plait.sharding_of(generator.assistant_model.lm_head.weight).tiles == (4, 1)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 1}, {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2}],
    ids=str,
)
def test_generate_gives_the_tokens_of_the_cpu(saved, options):
    plait.set_global_mesh(plait.make_mesh(fsdp=2, tp=2))
    ids = torch.randint(3, 128, (3, 5))
    model = AutoModelForCausalLM.from_pretrained(saved, device_map="auto")
    tokens = model.generate(ids.to("plait"), max_new_tokens=4, **options)
    assert_same(tokens, AutoModelForCausalLM.from_pretrained(saved).generate(ids, max_new_tokens=4, **options))
    assert set(plait.metrics()["host_ops"]) == ({"aten::multinomial"} if "do_sample" in options else set())


def test_sampling_follows_the_seed_on_any_mesh(saved):
    def sample(seed, **axes):
        plait.set_global_mesh(plait.make_mesh(**axes))
        model = AutoModelForCausalLM.from_pretrained(saved, device_map="auto")
        torch.manual_seed(seed)
        return model.generate(torch.full((4, 2), 5, device="plait"), max_new_tokens=4, do_sample=True, top_p=0.9)

    assert sample(0, fsdp=4).tolist() == sample(0, dp=2, tp=2).tolist() != sample(1, fsdp=4).tolist()


def test_a_sentence_transformer_encodes_split():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A plait has three strands.", "So?"]
    model, reference = SentenceTransformer(name), SentenceTransformer(name, device="cpu")
    assert {max(plait.sharding_of(p).tiles) for p in model.parameters()} == {4} and reference.device.type == "cpu"
    torch.testing.assert_close(model.encode(texts), reference.encode(texts))
