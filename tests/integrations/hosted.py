"""The samplers for torch's DataLoader inside their hosts. Each check passes on one process and on two."""

import copy
import functools
import itertools
import logging
import pickle
import warnings

import lightning
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed
from torch.utils.data import BatchSampler, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainingArguments

from arraysample import Mixture
from arraysample.integrations.torch import MixtureSampler, TokenBatchSampler, WeightedSampler
from tests.integrations import language_models
from tests.support.ranks import everyones, run_checks

ITEMS = list(range(24))
LENGTHS = [5 + item % 7 for item in ITEMS]  # Seven batches, which two ranks cannot share as they are.
WHOLE = {"rank": 0, "world_size": 1}


def build(kind, **options):
    if kind == "batches":
        return TokenBatchSampler(LENGTHS, 33, **options)
    if kind == "mixture":
        return MixtureSampler(Mixture([15, 9]), len(ITEMS), **options)
    return WeightedSampler(LENGTHS, len(ITEMS), replacement=False, **{"seed": 0} | options)


BUILT_EARLY = {kind: build(kind) for kind in ("indices", "batches")}  # Before there is any group.


def loader_of(sampler, cls=DataLoader, **options):
    batched = isinstance(sampler, TokenBatchSampler)
    options |= {"batch_sampler": sampler} if batched else {"sampler": sampler, "batch_size": 3}
    return cls(ITEMS, **options)


def world():
    return distributed.get_world_size() if distributed.is_initialized() else 1


def lists(batches):
    return [batch.tolist() for batch in batches]


def assert_equal(got, expected):
    for own, wanted in everyones((got, expected)):
        assert own == wanted, f"{own} is not {wanted}"


def assert_whole_epochs(epochs):
    """The ranks take equally many steps, see each item once between them, and in a new order each time."""
    for parts in zip(*everyones(epochs), strict=True):
        assert len({len(part) for part in parts}) == 1
        assert sorted(item for part in parts for batch in part for item in batch) == ITEMS
    assert len(set(map(str, epochs))) == len(epochs)


def plain(kind, folder):
    for sampler in (build(kind), BUILT_EARLY[kind], pickle.loads(pickle.dumps(build(kind)))):
        assert type(copy.deepcopy(sampler)) is type(sampler)
        loader = loader_of(sampler)
        sampler.set_epoch(0)
        epochs = [lists(loader) for _ in range(3)]
        assert_whole_epochs(epochs)
        assert len(loader) == len(epochs[0])
    for workers, step in itertools.product((0, 1), (1, len(loader) - 1)):
        broken, resumed = build(kind), build(kind, seed=9)
        broken.set_epoch(1)
        list(itertools.islice(loader_of(broken, num_workers=workers), step))
        resumed.load_state_dict(everyones(broken.state_dict())[0])
        assert_equal([lists(loader_of(resumed)) for _ in range(2)], [epochs[1][step:], epochs[2]])


def accelerator(**options):
    AcceleratorState._reset_state(), GradientState._reset_state()
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


def prepared(kind, cls=DataLoader, workers=0, **options):
    sampler = build(kind)
    return accelerator(**options).prepare(loader_of(sampler, cls, num_workers=workers)), sampler


def first_epochs(kind, **options):
    loader, _ = prepared(kind, **options)
    return [lists(loader) for _ in range(4)]


def accelerate_divides_once(kind, folder):
    assert_whole_epochs(epochs := first_epochs(kind))
    BUILT_EARLY[kind].set_epoch(0)
    loader = accelerator().prepare(loader_of(BUILT_EARLY[kind]))
    assert_equal((lists(loader), len(loader)), (epochs[0], len(epochs[0])))
    seen = everyones(lists(accelerator().prepare(loader_of(build(kind, **WHOLE)))))
    assert {item for part in seen for batch in part for item in batch} == set(ITEMS)
    if kind == "indices":
        assert_whole_epochs(first_epochs(kind, dispatch_batches=True))


def accelerate_gets_the_epoch(kind, folder):
    epochs = first_epochs(kind)
    for options, on_loader in itertools.product(({}, {"use_stateful_dataloader": True}), (True, False)):
        loader, sampler = prepared(kind, workers=len(options), **options)
        (loader if on_loader else sampler).set_epoch(2)
        assert_equal([lists(loader), lists(loader)], epochs[2:])
        (loader if on_loader else sampler).set_epoch(0)
        assert_equal([lists(loader), lists(loader)], epochs[:2])
    loader, _ = prepared(kind, workers=1, use_stateful_dataloader=True)
    assert_equal([lists(loader), lists(loader)], epochs[:2])


def accelerate_skips_batches(kind, folder):
    epochs = first_epochs(kind)
    for told in ("loader", "sampler", "skipping loader", "state"):
        loader, sampler = prepared(kind)
        if told == "state":
            broken, saved = prepared(kind)
            broken.set_epoch(2)
            next(iter(broken))
            sampler.load_state_dict(saved.state_dict())
        elif told != "skipping loader":
            (loader if told == "loader" else sampler).set_epoch(2)
        rest = skip_first_batches(loader, 1)
        if told == "skipping loader":
            rest.set_epoch(2)
        assert_equal([lists(rest), lists(loader)], [epochs[2][1:], epochs[3]])
    sampler.load_state_dict(sampler.state_dict())
    with pytest.raises(RuntimeError, match="Call set_epoch"):
        list(skip_first_batches(prepared_again(sampler), 1))


def prepared_again(sampler):
    return accelerator().prepare(loader_of(sampler))


def accelerate_resumes_the_samplers_state(kind, folder):
    epochs = first_epochs(kind)
    for workers in (0, 1):
        loader, sampler = prepared(kind, workers=workers)
        lists(loader)
        states = [sampler.state_dict(), *(sampler.state_dict() for _ in loader)]
        for step, state in enumerate(states):
            loader, sampler = prepared(kind)
            sampler.load_state_dict(state)
            expected = [epochs[1][step:], epochs[2]] if epochs[1][step:] else epochs[2:]
            assert_equal([lists(loader), lists(loader)], expected)


def accelerate_resumes_a_stateful_loader(kind, folder):
    epochs = first_epochs(kind)
    for cls, workers in ((DataLoader, 0), (StatefulDataLoader, 0), (DataLoader, 1)):
        make = functools.partial(prepared, kind, cls, workers, use_stateful_dataloader=True)
        loader, _ = make()
        loader.set_epoch(1)
        states = [copy.deepcopy(loader.state_dict()) for _ in loader]
        for state, epoch, step in ((states[1], 1, 2), (states[-1], 2, 0)):
            loader, _ = make()
            loader.load_state_dict(state)
            if world() > 1:  # The state is only a count of batches.
                with pytest.raises(RuntimeError, match="Call set_epoch"):
                    list(loader)
            loader.set_epoch(epoch)
            assert_equal([lists(loader), lists(loader)], [epochs[epoch][step:], epochs[epoch + 1]])


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, items):
        self.seen.append(items.tolist())
        return {"loss": super().forward(torch.ones(1)).sum()}


def hugging_face(kind, folder):
    def collated(items):
        return {"items": torch.tensor(items)}

    class WithSampler(Trainer):
        def _get_train_sampler(self, *_):
            return sampler

        def get_train_dataloader(self):
            if kind != "batches":
                return super().get_train_dataloader()
            return self.accelerator.prepare(loader_of(sampler, collate_fn=collated))

    def train(step=None):
        options = {"per_device_train_batch_size": 3, "num_train_epochs": 3, "save_steps": 3}
        options |= {
            "save_strategy": "no" if step else "steps",
            "ddp_backend": "gloo" if world() > 1 else None,
        }
        arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
        trainer = WithSampler(model := Recorder(), arguments, collated, ITEMS)
        trainer.train(step and str(folder / f"checkpoint-{step}"))
        return model.seen

    epochs, sampler = first_epochs(kind), build(kind)
    assert_equal(seen := train(), [*epochs[0], *epochs[1], *epochs[2]])
    for step in (3, 9):
        assert_equal(train(step), seen[step:])
        sampler = build(kind)
        assert_equal(train(step), seen[step:])


class Module(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.layer, self.make_loader, self.epochs = torch.nn.Linear(1, 1), make_loader, [[], [], []]

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        self.epochs[self.current_epoch].append(batch.tolist())
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(kind, make_loader, checkpoint=None, strategy=DDPStrategy, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    options = quiet | {"use_distributed_sampler": kind != "batches", "max_epochs": 3} | options
    options |= {"enable_checkpointing": "callbacks" in options, "accelerator": "cpu", "devices": world()}
    trainer = lightning.Trainer(strategy=strategy() if world() > 1 else "auto", **options)
    trainer.fit(module := Module(make_loader), ckpt_path=checkpoint)
    return module.epochs


def lightning_divides_once(kind, folder):
    assert_whole_epochs(epochs := fit(kind, lambda: loader_of(BUILT_EARLY[kind])))
    for workers in (0, 1):
        make = functools.partial(lambda count: loader_of(build(kind), num_workers=count), workers)
        assert_equal(fit(kind, make, reload_dataloaders_every_n_epochs=1), epochs)
    if kind == "indices":
        assert_whole_epochs(fit(kind, lambda: loader_of(build(kind, **WHOLE))))


def lightning_resumes(kind, folder):
    cases = [(DataLoader, 1, {}), (StatefulDataLoader, 0, {}), (StatefulDataLoader, 1, {})]
    cases += [(StatefulDataLoader, 0, WHOLE)] * (kind == "indices")
    for number, (cls, workers, ranks) in enumerate(cases):

        def make(cls=cls, workers=workers, ranks=ranks):
            return loader_of(build(kind, **ranks), cls, num_workers=workers)

        saved = folder / str(number)
        savers = [ModelCheckpoint(saved, "{step}", save_top_k=-1, every_n_train_steps=1)]
        epochs = fit(kind, make, callbacks=[*savers, ModelCheckpoint(saved, "{epoch}", save_top_k=-1)])
        points = {} if ranks else {"epoch=1": (2, 0), f"step={2 * len(epochs[0])}": (2, 0)}
        points |= {f"step={len(epochs[0]) + 2}": (1, 2)} if cls is StatefulDataLoader else {}
        for name, (epoch, step) in points.items():
            expected = [*[[]] * epoch, epochs[epoch][step:], *epochs[epoch + 1 :]]
            assert_equal((number, name, fit(kind, make, saved / f"{name}.ckpt")), (number, name, expected))


def two_ranks_keep_one_seed(folder):
    expected = first_epochs("indices")[0]
    torch.manual_seed(distributed.get_rank() + 1)
    for ranks in ({}, WHOLE):
        assert_equal(lists(prepared_again(WeightedSampler(LENGTHS, 24, False, **ranks))), expected)
    assert_equal(list(WeightedSampler(LENGTHS, 24, False)), list(build("indices")))
    assert_equal(list(LOOKED_AT_EARLY), list(build("indices")))


LOOKED_AT_EARLY = WeightedSampler(LENGTHS, 24, False)
next(iter(LOOKED_AT_EARLY))
LOOKED_AT_EARLY.set_epoch(0)
UNSEEDED_EARLY = build("batches", seed=None)


def what_cannot_work_is_refused(folder):
    for kind in BUILT_EARLY:
        with pytest.raises(ValueError, match="divides it again among 2"):
            list(prepared_again(build(kind, rank=distributed.get_rank(), world_size=2)))
        with pytest.raises(ValueError, match="seed is None"):
            list(prepared_again(build(kind, seed=None, **WHOLE)))
    with pytest.raises(ValueError, match="seed is None"):
        list(UNSEEDED_EARLY)
    with pytest.raises(ValueError, match="seed is None"):
        fit("indices", lambda: loader_of(build("indices", seed=None, **WHOLE)))
    with pytest.raises(ValueError, match="dispatch_batches=False"):
        len(prepared("batches", dispatch_batches=True)[0])
    with pytest.raises(TypeError, match="use_distributed_sampler=False"):
        fit("batches", lambda: loader_of(build("batches")), use_distributed_sampler=True)


def a_dataset_that_takes_whole_batches_gets_the_epoch(folder):
    epochs, sampler = first_epochs("indices"), BatchSampler(build("indices"), 3, False)
    loader = accelerator().prepare(DataLoader(torch.tensor(ITEMS), None, sampler=sampler))
    for epoch in (2, 0):
        loader.set_epoch(epoch)
        assert_equal([lists(loader), lists(loader)], epochs[epoch : epoch + 2])


def each_rank_has_a_mixtures_shares(folder):
    """One position in six is of the second source, and two ranks take six a step."""

    def loader(**ranks):
        sampler = MixtureSampler(Mixture([1000, 200]), 1200, **ranks)
        return DataLoader(range(1200), 3, sampler=sampler), sampler

    def hosted(ranks, **options):
        return accelerator(**options).prepare(loader(**ranks)[0])

    stateful = {"use_stateful_dataloader": True}
    hosts = [loader()[0], hosted({}), hosted(WHOLE), hosted({}, **stateful)]
    for host in [*hosts, hosted({}, dispatch_batches=True), hosted({}, dispatch_batches=True, **stateful)]:
        parts = everyones(torch.cat(list(host)))
        assert sorted(torch.cat(parts).tolist()) == list(range(1200))
        assert all(70 < (part >= 1000).sum() < 130 for part in parts)

    (broken, saved), (resumed, sampler) = loader(), loader()
    batches = iter(accelerator().prepare(broken))
    seen = lists(itertools.islice(batches, 7))
    sampler.load_state_dict(saved.state_dict())
    assert_equal(seen + lists(resumed := accelerator().prepare(resumed)), lists(hosted({})))
    resumed.set_epoch(0)
    assert_equal(lists(skip_first_batches(resumed, 5))[:2], seen[5:])


def a_mixture_serves_both_trainers(folder):
    assert_whole_epochs(first_epochs("mixture"))
    hugging_face("mixture", folder)
    assert_whole_epochs(fit("mixture", lambda: loader_of(build("mixture"), num_workers=1)))


def the_parts_of_one_model_get_the_same_batches(folder):
    class OneModel(DDPStrategy):
        distributed_sampler_kwargs = property(lambda _: {"rank": 0, "num_replicas": 1})

    first, second = everyones(fit("indices", lambda: loader_of(build("indices")), strategy=OneModel)[0])
    assert first == second and sorted(itertools.chain(*first)) == ITEMS


ANY_RANKS = {
    f"{check.__name__}, {kind}": functools.partial(check, kind)
    for check in (
        plain,
        accelerate_divides_once,
        accelerate_gets_the_epoch,
        accelerate_skips_batches,
        accelerate_resumes_the_samplers_state,
        accelerate_resumes_a_stateful_loader,
        hugging_face,
        lightning_divides_once,
        lightning_resumes,
    )
    for kind in BUILT_EARLY
} | {check.__name__: check for check in language_models.CHECKS}
TWO_RANKS = [
    two_ranks_keep_one_seed,
    what_cannot_work_is_refused,
    a_dataset_that_takes_whole_batches_gets_the_epoch,
    each_rank_has_a_mixtures_shares,
    a_mixture_serves_both_trainers,
    the_parts_of_one_model_get_the_same_batches,
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    run_checks(ANY_RANKS | {check.__name__: check for check in TWO_RANKS}, ANY_RANKS)
