"""A fit that is resumed from any checkpoint trains on the batches of the uninterrupted fit."""

import io
import json
from pathlib import Path

import pytest
import torch
from integrations.lightning_runs import STORED_FITS, Module, fit, ids, loaders, stream
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException

from feedline.data import DataLoader
from feedline.integrations import _lightning_fit
from feedline.integrations.lightning import LoaderStates

pytestmark = pytest.mark.filterwarnings("ignore")
EVERYWHERE = ("within a step", "step", "validation", "epoch")


def check(make, estimates=False, callbacks=list, **options):
    whole = fit(Module(EVERYWHERE, estimates), make(), callbacks=callbacks(), **options)
    cuts = [cut for cut in whole.cuts if cut[1] <= len(whole.seen) // 2 + 1]
    assert len(cuts) > 3
    for place, done, checkpoint in cuts:
        rest = fit(Module((), estimates), make(), checkpoint, callbacks=callbacks(), **options)
        assert rest.seen == whole.seen[done:], (place, done)
    return whole.seen


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("map", {"limit_train_batches": 3}),
        ("map", {"val_check_interval": 2}),
        ("stateful", {"accumulate_grad_batches": 3}),
        ("generator", {}),
        ("torch's sampler", {"max_steps": 9}),
        ("our sampler", {"limit_train_batches": 3, "max_steps": 7, "estimates": True}),
        ("stream", {"limit_train_batches": 3}),
        ("stream", {"max_steps": 9, "estimates": True}),
        ("pipe", {"val_check_interval": 2}),
        ("iterable", {"max_steps": 9, "estimates": True}),
        ("endless", {"limit_train_batches": 2}),
    ],
    ids=str,
)
def test_one_loader(name, options):
    seen, steps = check(lambda: loaders(name), **options), options.get("limit_train_batches", 4)
    assert (seen[:steps] == seen[steps : 2 * steps]) == (name == "iterable")


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
@pytest.mark.parametrize("names", [("our sampler", "stateful"), ("stream", "pipe")], ids=str)
def test_combined_loaders(names, mode):
    seen = check(lambda: loaders(names, mode), max_epochs=2)
    assert len(seen) == (4 if mode == "min_size" else 10)


def test_sequential_loaders_are_left_as_they_are_in_validation():
    module, seen = Module(), []
    module.validation_step = lambda batch, batch_idx, dataloader_idx: seen.extend(ids(batch))
    combined = CombinedLoader([DataLoader(stream(2), 2), DataLoader(stream(1), 2)], "sequential")
    fit(module, loaders("map"), max_steps=1).trainer.validate(module, combined, verbose=False)
    assert seen == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize("name", ["map", "stream"])
@pytest.mark.parametrize("step", [3, 4])
def test_a_checkpoint_on_sigterm(name, step):
    module = Module(["exception"], sigterm_at=step)
    with pytest.raises(SIGTERMException):
        fit(module, loaders(name), callbacks=[LambdaCallback(on_exception=lambda *_: module.cut("exception"))])
    assert module.seen + fit(Module(), loaders(name), module.cuts[0][2]).seen == fit(Module(), loaders(name)).seen


@pytest.mark.parametrize("name", ["torch's sampler", "stream"])
def test_a_fit_that_max_steps_has_stopped_goes_on_within_its_epoch(name):
    module = fit(Module(["end"]), loaders(name), max_steps=2)
    module.cut("end")
    rest = fit(Module(), loaders(name), module.cuts[0][2], max_steps=10)
    assert module.seen + rest.seen == fit(Module(), loaders(name), max_steps=10).seen


def test_with_the_callback_a_fit_that_was_resumed_from_an_epochs_last_step_can_be_resumed_again():
    whole = fit(Module(["step"]), loaders("map"))
    second = fit(Module(["step", "epoch"]), loaders("map"), whole.cuts[3][2], callbacks=[LoaderStates()])
    for place, done, checkpoint in second.cuts[2:6]:
        rest = fit(Module(), loaders("map"), checkpoint, callbacks=[LoaderStates()])
        assert rest.seen == whole.seen[4 + done :], (place, done)


def test_a_callback_that_peeks_at_the_loader_changes_nothing():
    def peeking():
        return [LambdaCallback(on_train_batch_end=lambda trainer, *_: next(iter(trainer.train_dataloader)))]

    assert check(lambda: loaders("map"), callbacks=peeking, max_epochs=2) == fit(Module(), loaders("map")).seen[:8]


def test_the_epoch_that_the_user_gives_a_stream_is_kept():
    def choose(trainer, module):
        trainer.train_dataloader.dataset.set_epoch(7)

    choosing = [LambdaCallback(on_train_epoch_start=choose)]
    seen = fit(Module(), loaders("stream"), limit_train_batches=4, callbacks=choosing).seen
    (loader := loaders("stream")).set_epoch(7)
    assert seen == list(map(ids, loader)) * 3


def test_a_new_loader_of_one_stream_in_each_epoch_gets_a_new_order():
    module, rows = Module(), stream(4).shuffle(0)
    module.train_dataloader = lambda: DataLoader(rows, 2, seed=1)
    fit(module, None, reload_dataloaders_every_n_epochs=1)
    assert module.seen == fit(Module(), loaders("stream")).seen


def test_other_data_may_follow_a_checkpoint_from_between_epochs():
    checkpoint = fit(Module(["epoch"]), loaders("map"), max_epochs=1).cuts[0][2]
    assert fit(Module(), DataLoader(stream(2), 2), checkpoint, max_epochs=2).seen == [[0, 1], [2, 3]]


class RestoresLate(SingleDeviceStrategy):
    restore_checkpoint_after_setup = True


def test_a_strategy_that_reads_the_checkpoint_after_the_iterator_is_made():
    def resumed(name):
        whole = fit(Module(["step"]), loaders(name), max_steps=4)
        return whole.seen[2:], fit(
            Module((), True), loaders(name), whole.cuts[1][2], max_steps=4, strategy=RestoresLate()
        )

    for name in ("map", "generator"):
        expected, rest = resumed(name)
        assert rest.seen == expected
    with pytest.warns(UserWarning, match="The loader starts over"):
        resumed("stream")


def test_a_state_that_the_user_loads_as_training_starts_is_honoured():
    next(iter(loader := loaders("generator")))
    state, expected = loader.state_dict(), list(map(ids, loaders("generator")))[1:]
    loading = LambdaCallback(on_train_start=lambda trainer, _: trainer.train_dataloader.load_state_dict(state))
    assert fit(Module(), loaders("generator"), max_epochs=1, callbacks=[loading]).seen == expected


def test_combined_loaders_without_a_seed_have_torchs_order():
    def seen(kind):
        torch.manual_seed(0)
        return fit(Module(), [kind([{"id": n} for n in range(size)], 2, shuffle=True) for size in (4, 10)]).seen

    assert seen(DataLoader) == seen(torch.utils.data.DataLoader)


def test_a_loop_that_cannot_be_read_warns_and_refuses_to_resume(monkeypatch):
    checkpoint = fit(Module(["step"]), loaders("map"), max_steps=1).cuts[0][2]
    monkeypatch.setattr(_lightning_fit.Fit, "fetched", property(lambda fit: fit._fetcher.renamed))
    with pytest.warns(UserWarning, match="cannot follow the training loop"):
        assert len(fit(Module(), loaders("map")).seen) == 12
    with pytest.raises(RuntimeError, match="cannot resume exactly"):
        fit(Module(), loaders("map"), checkpoint)


@pytest.mark.parametrize("name", STORED_FITS)
def test_checkpoints_of_the_first_release_go_on_exactly(name):
    names, mode, options = STORED_FITS[name]
    stored = json.loads((Path(__file__).parents[1] / "stored/0.1/frameworks/lightning.json").read_text())[name]
    checkpoint = torch.load(io.BytesIO(fit(Module(["step"]), loaders("map"), max_steps=1).cuts[0][2]))
    for done, loop in stored["cuts"]:
        checkpoint["loops"]["fit_loop"] = loop
        torch.save(checkpoint, file := io.BytesIO())
        assert fit(Module(), loaders(names, mode), file.getvalue(), **options).seen == stored["seen"][done:], done
