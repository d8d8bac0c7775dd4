"""Answers, templates, paragraphs and deletion, against prompts that are written out and scored one by one."""

from functools import cache
from itertools import permutations

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import winordx as wx
from winordx.ordshap import Game, explain_text
from winordx.ordshap.exact import literal_gamma

transformers = pytest.importorskip("transformers", reason="needs the text extra")
tokenizers = pytest.importorskip("tokenizers")
for_text = wx.Contributions.for_text

PASSAGES = ["The home team won.", "Rain fell.\nIt was cold.", "Fans sang"]
TEMPLATE = "Notes:\n{}\nWho won?"
ANSWER = " The home team"
CORPUS = [TEMPLATE.format("\n\n".join(PASSAGES)) + ANSWER, " ".join(PASSAGES), 'Q: {"a": 1}']
KINDS = ["wordpiece", "bytes", "llama", "old llama", "t5"]


@cache
def make_tokenizer(kind):
    """A small one of each common kind, trained on `CORPUS`."""
    special = ["<pad>", "<s>", "</s>", "<unk>"]
    steps, trainers = tokenizers.pre_tokenizers, tokenizers.trainers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    trainer = trainers.BpeTrainer(vocab_size=70, special_tokens=special, show_progress=False)
    backend.pre_tokenizer = steps.ByteLevel(add_prefix_space=False) if kind == "bytes" else steps.Metaspace()
    if kind == "wordpiece":
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="<unk>"))
        trainer = trainers.WordPieceTrainer(vocab_size=70, special_tokens=special, show_progress=False)
        backend.pre_tokenizer = steps.BertPreTokenizer()
    backend.train_from_iterator([word for text in CORPUS for word in [*text.splitlines(), "\n"]], trainer)
    if kind == "llama":
        backend.pre_tokenizer = steps.Metaspace(prepend_scheme="first", split=False)
    if kind == "old llama":
        backend.pre_tokenizer = None
        marks = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(marks)
    frame = {"wordpiece": "<s> $A </s>", "bytes": "$A", "t5": "$A </s>"}.get(kind, "<s> $A")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=frame, pair=f"{frame} $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    names = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], special))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


@cache
def make_model(kind, positions=128):
    torch.manual_seed(0)
    shared = {"vocab_size": 80, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.5, "max_position_embeddings": positions, **shared}
    if kind == "gpt":
        config = transformers.GPT2Config(
            n_embd=8, n_layer=1, n_head=1, n_positions=positions, initializer_range=0.5, **shared
        )
        model = transformers.GPT2LMHeadModel(config)
    elif kind == "t5":
        config = transformers.T5Config(
            d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0, **shared
        )
        model = transformers.T5ForConditionalGeneration(config)
    elif kind == "bart":
        halves = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
        layers = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
        config = transformers.BartConfig(d_model=8, init_std=0.5, max_position_embeddings=positions, **layers, **shared)
        model = transformers.BartForConditionalGeneration(config)
    elif kind == "bert":
        model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=3, **sizes))
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    return model.double().eval()


def prompt_tokens(model, tokenizer, prompt):
    tokens = tokenizer(prompt).input_ids
    if not model.config.is_encoder_decoder and tokens[-1:] == [tokenizer.eos_token_id]:
        return tokens[:-1]
    return tokens or [tokenizer.bos_token_id]


@torch.no_grad()
def log_probability(model, tokenizer, tokens, answer=ANSWER):
    """From the model's own training loss."""
    if model.config.is_encoder_decoder:
        labels = tokenizer(answer, add_special_tokens=False).input_ids
        return -len(labels) * model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()
    before, both = (tokenizer(text, add_special_tokens=False).input_ids for text in ("won?", "won?" + answer))
    written = both[len(before) :]
    labels = torch.tensor([[-100] * len(tokens) + written])
    return -len(written) * model(torch.tensor([tokens + written]), labels=labels).loss.item()


def shapley(output, count):
    """The mean over all orders of joining. `output` gets the places of those present."""
    output = cache(output)
    gains = np.zeros(count)
    orders = list(permutations(range(count)))
    for order in orders:
        gains[list(order)] += np.diff([output(tuple(sorted(order[:size]))) for size in range(count + 1)])
    return gains / len(orders)


def gamma(output, count):
    output = cache(output)

    def game(present, place):
        return [output(tuple(i for i in where.argsort() if here[i])) for here, where in zip(present, place)]

    return literal_gamma(Game(game, count))


PAIRINGS = [
    ("gpt", "bytes"),
    ("gpt", "wordpiece"),
    ("llama", "llama"),
    ("llama", "old llama"),
    ("t5", "t5"),
    ("bart", "wordpiece"),
]


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize("kind, style", PAIRINGS)
def test_deleted_passages_equal_the_prompts_written_out(kind, style, template):
    model, tokenizer = make_model(kind), make_tokenizer(style)

    def output(kept):
        prompt = (template or "{}").format("\n\n".join(PASSAGES[i] for i in kept))
        return log_probability(model, tokenizer, prompt_tokens(model, tokenizer, prompt))

    options = {"tokenizer": tokenizer, "by": "paragraph", "template": template, "answer": ANSWER, "baseline": ""}
    why = for_text(model, "\n\n".join(PASSAGES), **options)
    assert why.by_player()["player"].tolist() == PASSAGES
    assert_allclose(why.by_player()["contribution"], shapley(output, 3), atol=1e-4)
    assert_allclose([why.base[0], why.output[0]], [output(()), output((0, 1, 2))], atol=1e-4)
    assert "the log-probability of ' The home team'" in why.sentence(0) and "every paragraph deleted" in why.sentence(0)

    order = explain_text(model, "\n\n".join(PASSAGES), moves=True, budget=40, **options)
    assert_allclose(order.gamma[0], gamma(output, 3), atol=1e-4)
    assert_allclose(order.moves[0, 0], [output(kept) for kept in [(0, 1, 2), (1, 0, 2), (1, 2, 0)]], atol=1e-4)
    assert order.calls[0] == 16 and "series 0, the log-probability of" in repr(order)


@pytest.mark.parametrize("kind, style", PAIRINGS)
def test_hidden_words_leave_the_template_alone(kind, style):
    model, tokenizer = make_model(kind), make_tokenizer(style)
    words = ["Rain", "fell", "cold"]

    def tokens_of(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    whole = prompt_tokens(model, tokenizer, "Notes: Rain fell cold Who won?")
    first = int(whole[0] == tokenizer.bos_token_id)
    edges = [first + len(tokens_of(" ".join(["Notes:", *words[:size]]))) for size in range(4)]

    def output(kept):
        tokens = list(whole)
        for word in set(range(3)) - set(kept):
            tokens[edges[word] : edges[word + 1]] = [3] * (edges[word + 1] - edges[word])
        return log_probability(model, tokenizer, tokens)

    why = for_text(model, " Rain fell cold", tokenizer=tokenizer, template="Notes:{} Who won?", answer=ANSWER)
    assert why.labels[0].tolist() == words
    assert_allclose(why.by_player()["contribution"], shapley(output, 3), atol=1e-4)
    assert_allclose(why.base[0], output(()), atol=1e-4)


@pytest.mark.parametrize("kind, style", [("llama", "llama"), ("t5", "t5")])
def test_gradients_reach_the_words_of_a_prompt_with_an_answer(kind, style):
    options = {"tokenizer": make_tokenizer(style), "template": TEMPLATE, "answer": ANSWER}
    exact, found = (
        for_text(make_model(kind), "The home team won Rain fell", method=method, **options)
        for method in ("exact", "gradients")
    )
    assert found.meta["estimator"] == "gradients"
    assert np.square(found.signed - exact.signed).sum() < 0.1 * np.square(exact.signed).sum()


@pytest.mark.parametrize("style", KINDS)
@pytest.mark.parametrize(
    "by, labels",
    [("sentence", ["The home team won.", "Rain fell.", "It was cold.", "Fans sang"]), ("paragraph", PASSAGES)],
)
def test_every_tokenizer_gives_the_same_players(style, by, labels):
    options = {"tokenizer": make_tokenizer(style), "by": by, "template": TEMPLATE}
    assert for_text(make_model("llama"), "\n\n".join(PASSAGES), **options).labels[0].tolist() == labels


@pytest.mark.parametrize("baseline", [None, ""])
def test_a_text_is_explained_alike_in_any_company(baseline):
    """After "Notes: ", a space joins the first word of one text, and stands alone before the other."""
    model, tokenizer = make_model("gpt"), make_tokenizer("bytes")
    options = {"tokenizer": tokenizer, "template": "Notes: {}ome", "answer": ANSWER, "baseline": baseline}
    texts = ["team h", "Q cold", "Rain"]
    together = for_text(model, texts, **options)
    for row, text in enumerate(texts):
        expected = log_probability(model, tokenizer, tokenizer(f"Notes: {text}ome").input_ids)
        assert_allclose(together.output[row], expected, atol=1e-4)
        alone = for_text(model, text, **options).by_player()["contribution"]
        assert_allclose(together[row].by_player()["contribution"], alone, atol=1e-9)


@pytest.mark.parametrize("kind, style", [("t5", "t5"), ("llama", "old llama")])
@pytest.mark.parametrize("baseline", [None, ""])
def test_a_first_token_and_its_rival(kind, style, baseline, tmp_path):
    model, tokenizer = make_model(kind), make_tokenizer(style)
    model.save_pretrained(tmp_path)
    options = {"tokenizer": tokenizer, "template": 'Q: {"a": {}}', "baseline": baseline, "target": " won"}
    tokens = prompt_tokens(model, tokenizer, 'Q: {"a": Rain fell}')
    won, team = (log_probability(model, tokenizer, tokens, word) for word in (" won", " team"))
    assert_allclose(for_text(tmp_path, "Rain fell", versus=" team", **options).output, won - team, atol=1e-4)
    assert_allclose(explain_text(model, "Rain fell", **options).predictions, np.exp(won), rtol=1e-4)
    log_odds = won - np.log1p(-np.exp(won))
    assert_allclose(explain_text(model, "Rain fell", scale="auto", **options).predictions, log_odds, atol=1e-4)


def test_deleted_words_of_a_classifier_and_of_a_pair():
    model, tokenizer = make_model("bert"), make_tokenizer("wordpiece")
    words = ["cold", ",", "cold", "Rain"]

    @torch.no_grad()
    def output(kept, paired):
        parts = [[i for i in kept if i < 3], [i for i in kept if i == 3]] if paired else [kept]
        texts = ([" ".join(words[i] for i in part)] for part in parts)
        return model(**tokenizer(*texts, return_tensors="pt")).logits.softmax(1)[0, 2].item()

    options = {"tokenizer": tokenizer, "baseline": "", "target": "LABEL_2"}
    order = explain_text(model, "cold, cold Rain", **options)
    assert_allclose(order.gamma[0], gamma(lambda kept: output(kept, False), 4), atol=1e-9)
    why = for_text(model, "cold, cold", pairs="Rain", scale="output", **options)
    assert_allclose(why.by_player()["contribution"], shapley(lambda kept: output(kept, True), 4), atol=1e-9)


class Priced(torch.nn.Module):
    def forward(self, ids, price):
        return {"total": (ids.sum(1, keepdim=True) * price[:, None]).squeeze(), "other": ids}


def test_deletion_with_a_module_of_ones_own_and_an_extra():
    tokenizer = make_tokenizer("wordpiece")
    model = wx.Predictor(Priced(), output="values", select="total")
    why = for_text(model, ["cold Rain", "won"], tokenizer=tokenizer, baseline="", extras={"price": [2.0, -1.0]})
    sums = [sum(tokenizer(word, add_special_tokens=False).input_ids) for word in ("cold", "Rain", "won")]
    assert_allclose(why.by_player()["contribution"], np.multiply(sums, [2, 2, -1]))


@pytest.mark.parametrize("explain", [for_text, explain_text])
def test_the_calls_of_a_deleted_text_are_the_prompts_that_the_model_read(explain):
    model = make_model.__wrapped__("llama").bfloat16().train()  # so that a copy runs
    prompts = []
    model.register_forward_pre_hook(lambda _, given: prompts.extend(map(tuple, given[0].tolist())))
    text = "The home team won Rain fell It was cold Fans sang Who"
    result = explain(model, text, tokenizer=make_tokenizer("llama"), answer=ANSWER, baseline="", budget=150)
    assert result.calls[0] == len(prompts) == len(set(prompts)) <= 150
    assert model.training and model.dtype == torch.bfloat16


@pytest.mark.parametrize("explain", [for_text, explain_text])
@pytest.mark.parametrize(
    "kind, options, message",
    [
        ("gpt", {"template": "Who won?"}, "must hold {} once"),
        ("gpt", {"template": "{} or {}"}, "holds it 2 times"),
        ("gpt", {"template": ["{}"]}, "template must be a string"),
        ("gpt", {"template": "{}" + " won" * 8}, "in its template has 9 tokens, and the model takes 8"),
        ("gpt", {"answer": " won" * 9, "baseline": ""}, "with the answer, has 9 tokens, and the model takes 8"),
        ("bart", {"answer": " won" * 9}, "with the answer, has 9 tokens, and the model takes 8"),
        ("gpt", {"answer": ""}, "has no tokens"),
        ("gpt", {"answer": [" won"]}, "answer must be one string"),
        ("gpt", {"answer": " zzz"}, "cannot write"),
        ("gpt", {"answer": " won", "target": " won"}, "Pass only one"),
        ("bert", {"answer": " won"}, "is for a language model"),
        ("bert", {"template": "{}", "pairs": "won"}, "takes no pairs"),
        ("gpt", {"baseline": "", "method": "gradients"}, "method=.gradients."),
        ("gpt", {"baseline": "", "extras": {"weight": wx.PerStep([[1.0]])}}, "an entry for each token"),
    ],
)
def test_a_bad_prompt_is_refused(explain, kind, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explain(make_model(kind, positions=8), " won", tokenizer=make_tokenizer("bytes"), **options)


@pytest.mark.long
@pytest.mark.parametrize(
    "name, loader",
    [("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM"), ("google/flan-t5-small", "AutoModelForSeq2SeqLM")],
)
def test_a_real_model_rests_its_answer_on_the_passage_that_holds_it(name, loader):
    try:
        model = getattr(transformers, loader).from_pretrained(name).float()
    except OSError as error:
        pytest.skip(f"needs {name} from Hugging Face: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    passages = ["It rained all day.", "The cup was won by Port Elm.", "Tickets cost $12."]
    template, answer = "Notes:\n{}\nQuestion: Who won the cup?\nAnswer:", " Port Elm"

    def output(kept):
        prompt = template.format("\n\n".join(passages[i] for i in kept))
        return log_probability(model, tokenizer, prompt_tokens(model, tokenizer, prompt), answer)

    options = {"by": "paragraph", "template": template, "answer": answer}
    deleted = for_text(name, "\n\n".join(passages), baseline="", **options)
    assert_allclose(deleted.by_player()["contribution"], shapley(output, 3), atol=2e-3)
    order = explain_text(model, "\n\n".join(passages), baseline="", **options)
    assert_allclose(order.gamma[0], gamma(output, 3), atol=2e-3)
    hidden = for_text(model, "\n\n".join(passages), **options)
    assert_allclose(hidden.output, deleted.output, atol=2e-3)
    assert hidden.top(1)["player"].item() == deleted.top(1)["player"].item() == passages[1]
