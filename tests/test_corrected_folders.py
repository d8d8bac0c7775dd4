"""A folder from release 0.1.0 goes on, also where its scores are corrected."""

import shutil

import pytest
from corrected import FOLDERS, explain, fitted_winit
from numpy.testing import assert_allclose, assert_array_equal
from pins import numbers_of

import winordx as wx
from winordx.core.storage import digest, read, write
from winordx.explainer import workers
from winordx.models.generators import without_carrying

NAMES = ["ordshap", "dynamask", "deeplift", "winit"]


def released(name, tmp_path, shards=4):
    folder = shutil.copytree(FOLDERS / name, tmp_path / name)
    for path in sorted(folder.glob("shard-*.wx"))[shards:]:
        path.unlink()
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.wx")}


def assert_same(result, expected):
    for field, array in numbers_of(expected).items():
        assert_allclose(getattr(result, field), array, atol=1e-6, err_msg=field)


def as_trained_here(folder):
    """Training differs in its last digits between processors, so the index is given this one's generator."""
    kind, index = read(folder / "shards.wx")
    index["identity"]["what was fitted"] = digest(without_carrying(fitted_winit().generator))
    write(folder / "shards.wx", kind, index)


@pytest.mark.parametrize("name", NAMES)
def test_half_a_folder_is_finished_as_a_fresh_run_by_its_own_model_alone(name, tmp_path):
    folder = released(name, tmp_path, shards=2)
    if name == "winit":
        as_trained_here(folder)
    before = contents(folder)
    with pytest.raises(ValueError, match=r"differs in (the model's weights|what the model)"):
        explain(name, folder, scale=1.5)
    assert contents(folder) == before

    with pytest.warns(UserWarning, match=r"2 shards from an earlier release.*computed again"):
        finished = explain(name, folder)
    fresh = explain(name, None)
    for result in (finished, wx.load(folder), explain(name, folder)):
        assert_same(result, fresh)
    assert before.items() <= contents(folder).items()


def test_a_generator_fitted_on_other_data_is_refused(tmp_path):
    with pytest.raises(ValueError, match="what was fitted"):
        explain("winit", released("winit", tmp_path, shards=2), train_seed=2)


@pytest.mark.filterwarnings("ignore:.*from an earlier release")
@pytest.mark.parametrize("name", ["ordshap", "dynamask"])
def test_old_and_new_scores_are_never_joined(name, tmp_path, monkeypatch):
    folder = released(name, tmp_path)
    old = wx.load(folder)

    def save_all_but_the_last(folder, number, result, save=workers.save_shard):
        if number == 3:
            raise InterruptedError
        save(folder, number, result)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(workers, "save_shard", save_all_but_the_last)
        explain(name, folder)
    assert_same(wx.load(folder), old)
    (folder / "shard-000000.wx").unlink()
    with pytest.raises(ValueError, match="lacks 1 of its 4 shards"):
        wx.load(folder)
    assert_same(explain(name, folder), explain(name, None))


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_folder_loads_as_it_was_saved(name, tmp_path):
    folder = released(name, tmp_path)
    field = "value" if name == "ordshap" else "values"
    assert_array_equal(getattr(wx.load(folder), field)[1], getattr(wx.load(folder / "shard-000001.wx"), field)[0])
