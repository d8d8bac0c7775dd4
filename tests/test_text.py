"""OrdShap for text: tiny models of every kind, two real ones, and the real token data."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import winordx as wx
from winordx.ordshap import Game, explain_text, solve
from winordx.ordshap.exact import literal_gamma

transformers = pytest.importorskip("transformers", reason="needs the text extra")
NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(scope="module")
def pipeline():
    try:
        return transformers.pipeline("text-classification", NAME, device="cpu")
    except OSError as error:
        pytest.skip(f"needs {NAME} from Hugging Face: {error}")


def on_strings(pipeline, parts):
    """The game played on strings, which the pipeline tokenizes afresh."""
    masks = [" ".join(["[MASK]"] * len(pipeline.tokenizer.tokenize(part))) for part in parts]

    def function(present, place):
        texts = [
            " ".join(parts[i] if here[i] else masks[i] for i in where.argsort()) for here, where in zip(present, place)
        ]
        with torch.no_grad():
            return pipeline.model(**pipeline.tokenizer(texts, return_tensors="pt")).logits.softmax(1)[:, 1]

    return solve(Game(function, len(parts)), method="exact")


@pytest.mark.parametrize(
    "text, by, parts",
    [
        ("Unwatchable  yet charming", "word", ["Unwatchable", "yet", "charming"]),
        (" isn't bad!", "word", ["isn't", "bad", "!"]),
        ("It cost $3.50. Awful food!\nWe loved it", "sentence", ["It cost $3.50.", "Awful food!", "We loved it"]),
        ("good", "word", ["good"]),
    ],
)
def test_equal_to_moving_and_masking_the_strings(pipeline, text, by, parts):
    order = explain_text(pipeline, text, by=by)
    assert order.players["label"].tolist() == parts
    assert_allclose(order.gamma[0], on_strings(pipeline, parts).gamma, atol=1e-4)
    assert_allclose(
        order.predictions, [p["score"] for p in pipeline(text, top_k=None) if p["label"] == "POSITIVE"], atol=1e-5
    )


def test_by_name_with_several_texts_and_a_target_label(pipeline):
    order = explain_text(NAME, ["so <b> dull", "great"], target="NEGATIVE", budget=120)
    assert order.predictions[0] > 0.9 > 0.1 > order.predictions[1]
    assert order.top(1, series=0)["label"].item() == "dull" and order.calls.max() <= 120
    assert not order.value[1, 1:].any()
    assert "&lt;</span>" in str(order.highlight(0)) and "NEGATIVE" in str(order.highlight(0))


@pytest.mark.parametrize(
    "texts, options, message",
    [
        ("  ", {}, "no words"),
        ([], {}, "one or more strings"),
        (["fine", None], {}, "one or more strings"),
        ("word " * 600, {}, "602 tokens, and the model takes 512"),
        ("fine", {"by": "letter"}, "by='letter' is not known"),
        ("fine", {"target": "GOOD"}, "'NEGATIVE', 'POSITIVE'"),
        ("fine", {"baseline": "two words"}, "one token"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_text_or_options(pipeline, texts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explain_text(pipeline.model, texts, tokenizer=pipeline.tokenizer, **options)


WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "soup", "was", "cold", "luke", "##warm"]
TINY = {
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "initializer_range": 0.5,
}
TINY_GPT = {"vocab_size": len(WORDS), "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}


def make_tokenizer(framed=True):
    import tokenizers

    pieces = tokenizers.Tokenizer(tokenizers.models.WordPiece({word: index for index, word in enumerate(WORDS)}))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    if not framed:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, unk_token="[UNK]")
    pieces.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces,
        unk_token="[UNK]",
        mask_token="[MASK]",
        pad_token="[PAD]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def tiny(kind, config, **options):
    torch.manual_seed(0)
    return getattr(transformers, kind)(getattr(transformers, config)(**options)).double().eval()


def bert(**options):
    return tiny("BertForSequenceClassification", "BertConfig", **TINY, **options)


def by_rewriting(output, words, tokenizer, stand_in="[MASK]"):
    """Gamma, where `output` gets each changed list of words and tokenizes it afresh."""
    masks = [" ".join([stand_in] * len(tokenizer.tokenize(word))) for word in words]

    def function(present, place):
        texts = [[words[i] if here[i] else masks[i] for i in where.argsort()] for here, where in zip(present, place)]
        with torch.no_grad():
            return [float(output(text)) for text in texts]

    return literal_gamma(Game(function, len(words)))


@pytest.mark.parametrize(
    "config, target, read, task, name",
    [
        ({"num_labels": 1}, None, lambda logits: logits[0], "regression", "output 0"),
        ({"num_labels": 2, "problem_type": "regression"}, 1, lambda logits: logits[1], "regression", "output LABEL_1"),
        (
            {"id2label": dict(enumerate(["hot", "cold", "wet"])), "problem_type": "multi_label_classification"},
            "wet",
            lambda logits: logits[2].sigmoid(),
            "multi-label",
            "class wet",
        ),
        ({"num_labels": 3}, -1, lambda logits: logits.softmax(0)[2], "classification", "class LABEL_2"),
    ],
)
def test_each_kind_of_head_is_read_as_it_was_trained(config, target, read, task, name):
    model = bert(**config)
    tokenizer = make_tokenizer()
    order = explain_text(model, "lukewarm soup was", tokenizer=tokenizer, target=target)

    def output(words):
        return read(model(**tokenizer(" ".join(words), return_tensors="pt")).logits[0])

    assert_allclose(order.gamma[0], by_rewriting(output, ["lukewarm", "soup", "was"], tokenizer), atol=1e-9)
    assert order.meta["task"] == task and name in repr(order)


@pytest.mark.parametrize("labels, function", [(1, None), (3, None), (3, "sigmoid"), (2, "none")])
def test_a_pipeline_is_explained_by_the_scores_that_it_reports(labels, function):
    options = {"function_to_apply": function} if function else {}
    pipeline = transformers.pipeline(
        "text-classification", bert(num_labels=labels), tokenizer=make_tokenizer(), device="cpu", **options
    )
    scores = {entry["label"]: entry["score"] for entry in pipeline(["cold soup"], top_k=None)[0]}
    order = explain_text(pipeline, "cold soup", target=None if labels == 1 else "LABEL_0")
    assert_allclose(order.predictions, scores["LABEL_0"], atol=1e-6)


def test_pairs_equal_the_model_on_rewritten_pairs():
    model = bert()
    tokenizer = make_tokenizer()
    order = explain_text(model, ["lukewarm", "the lukewarm"], pairs=["cold soup", "soup"], tokenizer=tokenizer)
    for row, (words, first) in enumerate([(["lukewarm", "cold", "soup"], 1), (["the", "lukewarm", "soup"], 2)]):

        def output(moved, first=first):
            encoded = tokenizer(" ".join(moved[:first]), " ".join(moved[first:]), return_tensors="pt")
            return model(**encoded).logits.softmax(1)[0, 1].detach()

        assert order[[row]].players["label"].tolist() == words
        assert_allclose(order.gamma[row], by_rewriting(output, words, tokenizer), atol=1e-9)
        assert_allclose(order.predictions[row], output(words), atol=1e-9)


class WithNumbers(nn.Module):
    """Tokens, a weight for each token, and a price for each text."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), 1).double()

    def forward(self, ids, price, weight):
        later = torch.arange(ids.shape[1])
        return ((self.embedding(ids)[..., 0] * weight * later).sum(1) / 10 * price).tanh()


def test_numbers_beside_the_tokens_reach_a_module_of_ones_own():
    model = WithNumbers()
    tokenizer = make_tokenizer()
    weights = {"[CLS]": 0.3, "[SEP]": 0.7, "the": 2.0, "soup": -1.0, "cold": 0.5, "[MASK]": 0.0}
    texts = ["the cold soup", "soup the"]
    per_token = [[weights[word] for word in f"[CLS] {text} [SEP]".split()] for text in texts]
    extras = {"price": [1.5, -2.0], "weight": wx.PerStep(per_token, removed=0)}
    order = explain_text(wx.Predictor(model, output="values"), texts, tokenizer=tokenizer, extras=extras)
    for row, text in enumerate(texts):

        def output(words, price=extras["price"][row]):
            framed = ["[CLS]", *words, "[SEP]"]
            weight = torch.tensor([[weights[word] for word in framed]], dtype=torch.float64)
            return model(torch.tensor([[WORDS.index(word) for word in framed]]), price, weight)

        count = len(text.split())
        assert_allclose(order.gamma[row, :count, :count], by_rewriting(output, text.split(), tokenizer), atol=1e-9)

    for name, wrong in [("price", [1.0]), ("weight", wx.PerStep([[1.0] * 3, [1.0] * 2]))]:
        with pytest.raises(ValueError, match=f"extras\\['{name}'\\]"):
            explain_text(model, texts, tokenizer=tokenizer, extras=extras | {name: wrong})


@pytest.mark.parametrize("framed", [False, True])
def test_the_next_token_of_a_language_model(framed, tmp_path):
    model = tiny("GPT2LMHeadModel", "GPT2Config", initializer_range=0.5, **TINY_GPT)
    tokenizer = make_tokenizer(framed)

    def probabilities(words):  # the closing [SEP] is no part of a text that is to be continued
        encoded = tokenizer(" ".join(words), return_tensors="pt")
        unclosed = {name: tensor[:, : -1 if framed else None] for name, tensor in encoded.items()}
        return model(**unclosed).logits[0, -1].softmax(0).detach()

    words = ["the", "lukewarm", "soup"]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    order = explain_text(tmp_path, " ".join(words), target="was", baseline="[UNK]")
    expected = by_rewriting(lambda moved: probabilities(moved)[7], words, tokenizer, "[UNK]")
    assert_allclose(order.gamma[0], expected, atol=1e-6)
    assert order.meta["output_name"] == "next token 'was'" and "next token 'was'" in repr(order)

    assert explain_text(model, " ".join(words), tokenizer=tokenizer).target[0] == probabilities(words).argmax()
    with pytest.raises(ValueError, match=r"target must be one token.*\['luke', '##warm'\]"):
        explain_text(model, "the soup", tokenizer=tokenizer, target="lukewarm")
    with pytest.raises(ValueError, match="takes no pairs="):
        explain_text(model, "the soup", tokenizer=tokenizer, pairs="was")


def test_a_real_language_model():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"needs distilbert/distilgpt2 from Hugging Face: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    order = explain_text(model, [" in Los", " in San"])
    with torch.no_grad():
        probabilities = model(**tokenizer(" in Los", return_tensors="pt")).logits[0, -1].softmax(0)
    assert_allclose(order.predictions[0], probabilities.max(), atol=1e-4)
    assert "next token ' Angeles'" in repr(order) and "next token ' Francisco'" in repr(order[[1]])
    assert order.top(1, series=0)["label"].item() == "Los" and order.position[0, 1] > 0


@pytest.mark.parametrize("padding", [None, 0])
def test_a_decoder_classifier_does_not_take_removed_words_for_padding(padding):
    model, unrelated = (
        tiny("GPT2ForSequenceClassification", "GPT2Config", initializer_range=0.5, pad_token_id=token, **TINY_GPT)
        for token in (padding, 1)
    )
    found, expected = (explain_text(m, "the cold soup", tokenizer=make_tokenizer(False)) for m in (model, unrelated))
    assert_allclose(found.gamma, expected.gamma, atol=1e-12)
    assert model.config.pad_token_id == padding


def test_length_limits_are_the_models_own():
    tokenizer = make_tokenizer(framed=False)
    roberta = tiny("RobertaForSequenceClassification", "RobertaConfig", max_position_embeddings=14, **TINY)
    assert explain_text(roberta, "the " * 12, tokenizer=tokenizer, by="sentence").value.shape == (1, 1)
    with pytest.raises(ValueError, match="13 tokens, and the model takes 12"):
        explain_text(roberta, "the " * 13, tokenizer=tokenizer)

    tokenizer.model_max_length = 4  # relative positions have no limit, whatever the tokenizer says
    xlnet = tiny("XLNetForSequenceClassification", "XLNetConfig", vocab_size=11, d_model=8, n_layer=1, n_head=1).float()
    order = explain_text(xlnet, "the " * 13, tokenizer=tokenizer, by="sentence")
    assert_allclose(order.predictions, xlnet(torch.full((1, 13), 5)).logits.softmax(1)[0, 1].item(), atol=1e-6)


@pytest.mark.parametrize("kind", ["BertForTokenClassification", "BertForMaskedLM", "BertModel"])
def test_a_model_with_an_output_for_each_token_is_refused(kind):
    with pytest.raises(ValueError, match="an output for each token"):
        explain_text(tiny(kind, "BertConfig", **TINY), "cold soup", tokenizer=make_tokenizer())


def test_a_budget_too_small_for_the_wordiest_text_is_refused_before_any_call():
    model = bert()
    model.register_forward_pre_hook(lambda *_: pytest.fail("called"))
    with pytest.raises(ValueError, match="budget=30 is too small for 3 players"):
        explain_text(model, ["lukewarm lukewarm", "the cold soup"], tokenizer=make_tokenizer(), budget=30)


def test_the_calls_of_a_text_are_the_rows_that_the_model_was_given():
    model = bert(num_labels=3)
    rows = []
    model.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    order = explain_text(model, ["the cold soup", "soup"], tokenizer=make_tokenizer(), placement=True)
    assert order.calls.sum() + order.meta["probe_calls"] == sum(rows)
    assert order.meta["revision"] == wx.OrdShap.revision


def test_a_summary_of_texts_goes_by_word():
    order = explain_text(bert(), ["cold soup", "the soup"], tokenizer=make_tokenizer())
    summary = order.summary().set_index("feature")
    assert_allclose(summary.loc["soup", "direction"], order.value[:, 1].mean())
    assert set(summary.index) == {"cold", "the", "soup"}


def test_the_real_sentences(real_data):
    table = wx.datasets.sentiment(real_data("sentiment"))
    assert table.groupby(["source", "label"]).size().tolist() == [500] * 6
    assert table["text"].str.contains("\x85").sum() == 2


def test_the_real_events(real_data):
    test = wx.datasets.physionet2012_events(real_data("physionet2012")).test
    assert len(test) == 4000 and (test.x[test.real] > 0).all()
    assert all(test.vocabulary[token].startswith("age") for token in test.x[:, 0, 0])
    stay = test[int(np.argmax(test.lengths == 12))]
    order = wx.OrdShap(wx.models.TransformerClassifier(len(test.vocabulary)), baseline=0).attribute(
        stay, times=stay.times
    )
    assert order.gamma.shape == (1, 12, len(set(stay.times[0, :12])))
    assert order.players["label"].tolist() == [test.vocabulary[token] for token in stay.x[0, :12, 0]]
