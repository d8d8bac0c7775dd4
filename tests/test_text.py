"""OrdShap for text, on a real sentiment model, and the real token data."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import winordx as wx
from winordx.ordshap import Game, explain_text, solve

transformers = pytest.importorskip("transformers", reason="needs the text extra")
NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(scope="module")
def pipeline():
    try:
        return transformers.pipeline("text-classification", NAME, device="cpu")
    except OSError as error:
        pytest.skip(f"needs {NAME} from huggingface.co: {error}")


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
