"""A folder from an older revision of a method goes on: its shards are computed again, beside the old ones."""

import shutil
from dataclasses import replace

import pytest
from corrected import FOLDERS, FOLDERS_OF_0_2, X, explain, function
from numpy.testing import assert_allclose, assert_array_equal
from pins import numbers_of

import winordx as wx
from winordx.core import storage
from winordx.explainer.base import Explainer
from winordx.explainer.shards import Plan, ShardFolder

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
        if array.dtype.kind == "f":
            assert_allclose(getattr(result, field), array, atol=1e-6, err_msg=field)
        else:
            assert_array_equal(getattr(result, field), array, err_msg=field)


@pytest.mark.parametrize("name", ["ordshap", "dynamask", "deeplift"])
def test_half_a_folder_is_finished_as_a_fresh_run_by_its_own_model_alone(name, tmp_path):
    folder = released(name, tmp_path, shards=2)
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


@pytest.mark.filterwarnings("ignore:.*from an earlier release")
def test_half_a_folder_of_contributions_from_0_2_is_finished_as_a_fresh_run(tmp_path):
    folder = shutil.copytree(FOLDERS_OF_0_2 / "contributions", tmp_path / "out")
    before = contents(folder)
    assert sorted(before) == ["shard-000000.wx", "shard-000001.wx", "shards.wx"]
    for other, cause in [({"scale": 1.5}, "what the model returns"), ({"train_seed": 2}, "what was fitted")]:
        with pytest.raises(ValueError, match=f"differs in {cause}"):
            explain("contributions", folder, **other)
    assert contents(folder) == before

    finished = explain("contributions", folder)
    fresh = explain("contributions", None)
    for result in (finished, wx.load(folder)):
        assert_same(result, fresh)
        assert result.meta["revision"] == wx.Contributions.revision
    assert before.items() <= contents(folder).items()
    assert (folder / f"shard-000001.r{wx.Contributions.revision}.wx").exists()


def test_half_a_folder_of_ordshap_from_0_2_is_finished_by_the_newer_estimator(tmp_path):
    folder = shutil.copytree(FOLDERS_OF_0_2 / "long-ordshap", tmp_path / "out")
    before = contents(folder)
    with pytest.warns(UserWarning, match="2 shards from an earlier release"):
        finished = explain("long ordshap", folder)
    assert_same(finished, explain("long ordshap", None))
    assert before.items() <= contents(folder).items()


def test_no_method_takes_the_shards_of_0_2_for_its_own():
    """Padding, codes and small probabilities are read otherwise since then, by every method."""
    exported = [*vars(wx).values(), *(getattr(wx.baselines, name) for name in wx.baselines.__all__)]
    methods = [each for each in exported if isinstance(each, type) and issubclass(each, Explainer)]
    assert len(methods) > 10 and min(method.revision for method in methods) > 2


@pytest.mark.parametrize("train_seed", [1, 2], ids=["a constant feature, which 0.1 forecast", "other data"])
def test_a_generator_fitted_otherwise_is_refused(train_seed, tmp_path):
    with pytest.raises(ValueError, match=r"what was fitted\. An earlier release began it"):
        explain("winit", released("winit", tmp_path, shards=2), train_seed=train_seed)


@pytest.mark.filterwarnings("ignore:.*from an earlier release")
@pytest.mark.parametrize("name", ["ordshap", "dynamask"])
def test_old_and_new_scores_are_never_joined(name, tmp_path, monkeypatch):
    folder = released(name, tmp_path)
    old = wx.load(folder)

    def save_all_but_the_last(self, number, result, save=ShardFolder.save):
        if number == 3:
            raise InterruptedError
        save(self, number, result)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(ShardFolder, "save", save_all_but_the_last)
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


class Scaled(Explainer):
    """Scores each cell with its value times `gain`."""

    gain = 1

    def _explain(self, model, inputs, progress):
        meta = {"method": "Scaled", **self.settings}
        values = self.gain * inputs.data.x
        return wx.Explanation(data=inputs.data, meta=meta, values=values, predictions=model.predictions(inputs))

    def attribute(self, x, out):
        return self._run(self._inputs(x), Plan(numbers=x[0].size), None, out, False)


def scaled(out, revision, gain=1, x=X, **settings):
    revised = type("Revised", (Scaled,), {"revision": revision, "gain": gain})
    return revised(function(1.0), **settings).attribute(x, out)


def test_a_revision_warns_only_where_the_scores_differ(tmp_path):
    scaled(tmp_path, 1)
    assert scaled(tmp_path, 3).meta["revision"] == 3
    assert len(list(tmp_path.glob("shard-*.r3.wx"))) == 4
    with pytest.warns(UserWarning, match="4 shards from an earlier release") as caught:
        assert_array_equal(scaled(tmp_path, 10, gain=2).values, 2 * X)
    assert len(caught) == 1
    with pytest.raises(ValueError, match="from a later release"):
        scaled(tmp_path, 3)


def test_across_revisions_only_shared_settings_are_compared_and_afterwards_all(tmp_path):
    scaled(tmp_path, 1, shared=1, dropped=1)
    for revision, changes, cause in [
        (1, {"shared": 1}, "dropped"),
        (3, {"shared": 2}, "shared"),
        (3, {"shared": 1, "x": X + 1}, "the data"),
    ]:
        with pytest.raises(ValueError, match=f"differs in {cause}"):
            scaled(tmp_path, revision, **changes)
    scaled(tmp_path, 3, shared=1, added=1)
    with pytest.raises(ValueError, match="differs in added"):
        scaled(tmp_path, 3, shared=1, added=2)


def test_a_damaged_shard_of_either_revision_is_made_good(tmp_path):
    scaled(tmp_path, 1)
    scaled(tmp_path, 3)
    for name in ("shard-000000.wx", "shard-000001.r3.wx", "shard-000002.wx", "shard-000002.r3.wx"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        wx.load(tmp_path)
    assert_array_equal(scaled(tmp_path, 3).values, X)


def test_a_read_only_folder_keeps_its_older_shards(tmp_path, monkeypatch):
    scaled(tmp_path, 1)
    before = contents(tmp_path)
    monkeypatch.setattr("os.access", lambda path, mode: False)
    with pytest.warns(UserWarning, match="kept, since the folder is read-only"):
        assert_array_equal(scaled(tmp_path, 3, gain=2).values, X)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("files", "gains"),
    [
        ({"0": 1, "1": 1, "2": 2, "3": 2}, [1, 1, 2, 2]),
        ({"0": 1, "1": 1, "0.full": 2, "1.full": 2, "2": 2, "3": 2}, [2, 2, 2, 2]),
        ({"0": 1, "1": 1, "2": 1, "3": 1, "0.full": 2}, [1, 1, 1, 1]),
        ({"0": 1, "1": 1, "0.full": 2, "2": 2, "3": 2}, None),
    ],
    ids=["finished as it was", "corrected", "correction interrupted", "neither is whole"],
)
def test_a_folder_that_0_2_went_on_with_opens_whole(files, gains, tmp_path, monkeypatch):
    """Each file's scores are the input times its format."""
    storage.write(tmp_path / "shards.wx", "shards", {"series": 4, "size": 1})
    whole = wx.Explanation(data=scaled(None, 1).data, meta={}, values=X, predictions=X)
    for name, version in files.items():
        with monkeypatch.context() as patch:
            patch.setattr(storage, "FORMAT", version)
            replace(whole, values=version * X)[int(name[0])].save(tmp_path / f"shard-00000{name}.wx")
    if gains is None:
        with pytest.raises(ValueError, match="lacks 1 of its 4 shards"):
            wx.load(tmp_path)
    else:
        assert_array_equal(wx.load(tmp_path).values, (X.T * gains).T)
