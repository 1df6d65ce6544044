"""A resumed run is the run that was never interrupted, and its ε is true."""

import itertools
import pickle
import random
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from fsdp_dp import CheckpointError, PrivacyEngine
from fsdp_dp.checkpoint import progress
from fsdp_dp.checkpoint.group import CheckpointGroup
from fsdp_dp.optimizer import mechanism_behind
from tests.support.loops import Loop, rdp
from tests.support.pool import device
from tests.support.runs import SEED, Run, assert_same
from tests.support.training import classify, privatise, weights, wrap


def uninterrupted(strategy, **options):
    return Run(strategy, **options).train_to(10).outcome()


def first_part(strategy, path, step, **options):
    run = Run(strategy, **options).save(path)
    return run.train_to(10, lambda: run.step == step and run.save(path)).outcome()


def second_part(strategy, path, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="fsdp_dp|tests")
        run = Run(strategy, weights_seed=1, **options).load(path)
    return run.train_to(10).outcome()


@pytest.mark.parametrize("step", [0, 4, 6])
@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.3},
        {"max_physical_batch_size": 3, "clipping": "adaptive"},
        {"batches": "shuffled", "dropout": 0.3},
        {"precision": "bf16-true", "clipping": "per_layer"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:bf16 has the range")
def test_saving_and_resuming_change_nothing(tmp_path, step, options):
    expected = uninterrupted("single", **options)
    assert_same(first_part("single", tmp_path, step, **options), expected)
    assert_same(second_part("single", tmp_path, **options), expected)
    loaded_first = Run(weights_seed=1, load_first=tmp_path, **options)
    assert_same(loaded_first.train_to(10).outcome(), expected)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("batches", ["", "distributed"])
def test_the_same_on_two_ranks(pool, tmp_path, strategy, batches):
    options = {"batches": batches, "dropout": 0.3}
    expected = pool.run(2, uninterrupted, strategy, **options)[0]
    assert_same(pool.run(2, first_part, strategy, tmp_path, 6, **options)[0], expected)
    for outcome in pool.run(2, second_part, strategy, tmp_path, **options):
        assert_same(outcome, expected)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "fsdp"), (3, "fsdp")),
        ((3, "fsdp"), (2, "ddp")),
        ((2, "ddp"), (4, "hsdp")),
        ((4, "hsdp"), (1, "single")),
    ],
    ids=str,
)
def test_another_world_size_and_strategy(pool, tmp_path, before, after):
    pool.run(before[0], first_part, before[1], tmp_path, 6)
    for outcome in pool.run(after[0], second_part, after[1], tmp_path):
        assert_same(outcome, uninterrupted("single"), tolerance=1e-4)


def test_a_checkpoint_of_format_version_1_resumes():
    outcome = second_part("single", Path(__file__).with_name("version-1"))
    assert outcome["epsilon"] == pytest.approx(uninterrupted("single")["epsilon"], rel=1e-12)
    assert_same(outcome, uninterrupted("single") | {"epsilon": outcome["epsilon"]}, 1e-4)


def noises(loop, steps):
    """Step on gradients of zero, and return each step's noise."""
    seen = []
    for _, x in zip(range(steps), loop.forever(), strict=False):
        loop.train([0 * x])
        seen.append(tuple(loop.model.weight.grad.flatten().tolist()))
    return seen


@pytest.mark.parametrize("engine", [{}, {"seed": None, "secure_mode": True}])
@pytest.mark.parametrize("way", ["checkpoint", "before make_private", "state_dict", "plain"])
def test_a_resumed_run_keeps_the_account_and_repeats_no_noise(tmp_path, engine, way):
    first, second = Loop(engine=engine), Loop(engine=engine)
    seen = noises(first, 5)
    first.engine.save_checkpoint(tmp_path, module=first.model, optimizer=first.optimizer)
    if way == "checkpoint":
        second.engine.load_checkpoint(tmp_path, module=second.model, optimizer=second.optimizer)
    elif way == "state_dict":
        second.optimizer.load_state_dict(pickle.loads(pickle.dumps(first.optimizer.state_dict())))
    else:
        second.engine = PrivacyEngine(**{"seed": 0, "accountant": "rdp"} | engine)
        model = wrap(nn.Linear(2, 1), "single")
        optimizer = torch.optim.SGD(model.parameters())
        if way == "plain":
            optimizer.load_state_dict(first.optimizer.state_dict())
        else:
            second.engine.load_checkpoint(tmp_path, module=model)
        second.model, second.optimizer, _, second.loader = privatise(
            model, second.loader, engine=second.engine, optimizer=optimizer, noise_multiplier=1
        )
    assert second.epsilon == first.epsilon
    assert len({*seen, *noises(second, 5)}) == 10
    assert second.epsilon == rdp((1, 0.3, 10))


def test_going_back_to_a_checkpoint_refunds_nothing(tmp_path):
    loop = Loop()
    seen, saved = noises(loop, 2), weights(loop.model)
    loop.engine.save_checkpoint(tmp_path, module=loop.model, optimizer=loop.optimizer)
    seen += noises(loop, 3)
    with pytest.warns(UserWarning, match="They stay in ε"):
        loop.engine.load_checkpoint(tmp_path, module=loop.model, optimizer=loop.optimizer)
    torch.testing.assert_close(weights(loop.model), saved)
    assert len({*seen, *noises(loop, 3)}) == 8
    assert loop.epsilon == rdp((1, 0.3, 8))


def test_a_later_load_takes_back_no_step(tmp_path):
    first = Run().train_to(2).save(tmp_path / "best").train_to(4).save(tmp_path / "last")
    second = Run()
    fresh = second.optimizer.state_dict()
    second.load(tmp_path / "last").optimizer.load_state_dict(fresh)
    with pytest.warns(UserWarning, match="They stay in ε"):
        second.load(tmp_path / "best")
    assert second.outcome()["epsilon"] == first.outcome()["epsilon"]


def save(loop, path):
    loop.engine.save_checkpoint(path, module=loop.model, optimizer=loop.optimizer)


def load(loop, path):
    loop.engine.load_checkpoint(path, module=loop.model, optimizer=loop.optimizer)
    return loop


@pytest.mark.filterwarnings("ignore:Some steps did not train")
def test_loading_inside_the_loop_gives_no_free_batches(tmp_path):
    loop, seen = Loop(poisson_sampling=False), []
    for _ in range(3):
        for number, x in enumerate(loop.loader):
            seen += x[:, 0].tolist()
            loop.train([x])
            if number == 0:
                save(loop, tmp_path)
                load(loop, tmp_path)
    assert len(seen) == 3 * len(set(seen))
    assert loop.epsilon == rdp((1, 1.0, 3))


def test_the_rest_of_an_epoch_is_paid_for_once(tmp_path):
    first = Loop(poisson_sampling=False)
    save(first.train([next(iter(first.loader))]), tmp_path)
    second = Loop(poisson_sampling=False)
    loops = [iter(load(second, tmp_path).loader)]
    next(loops[0])
    second.train(load(second, tmp_path).loader)
    assert second.epsilon == rdp((1, 1.0, 1))
    assert second.train(loops[0]).epsilon == rdp((1, 1.0, 2))


@pytest.mark.parametrize(("followed", "epochs"), [(True, 1), (False, 2)])
def test_a_skipped_batch_is_no_free_one_after_the_resume(tmp_path, followed, epochs):
    """A run that knows which batches it took goes on after them. Another may repeat one."""
    first = Loop(size=48, poisson_sampling=False, check_loop=followed)
    save(first.train(itertools.islice(first.loader, 1, 3)), tmp_path)
    second = load(Loop(size=48, poisson_sampling=False), tmp_path)
    rest = []
    assert second.train(rest.append(x) or x for x in second.loader).epsilon == rdp((1, 1.0, epochs))
    assert len(rest) == epochs


def test_another_noise_multiplier_is_pointed_out(tmp_path):
    save(Loop(), tmp_path)
    with pytest.warns(UserWarning, match="load it before make_private_with_epsilon"):
        assert load(Loop(noise_multiplier=2), tmp_path).optimizer.noise_multiplier == 2


def test_one_account_does_not_replace_another(tmp_path):
    Run().train_to(2).save(tmp_path)
    with pytest.raises(CheckpointError, match="load into a new PrivacyEngine"):
        Run().train_to(1).load(tmp_path)


def test_a_batch_that_was_read_ahead_is_trained_on_after_the_resume(tmp_path):
    first, second = Loop(), Loop()
    batches = iter(first.loader)
    current, ahead = next(batches), next(batches)
    first.train([current])
    first.engine.save_checkpoint(tmp_path, module=first.model, optimizer=first.optimizer)
    second.loader.dataset.copy_(first.loader.dataset)
    second.engine.load_checkpoint(tmp_path, module=second.model, optimizer=second.optimizer)
    rest = list(second.loader)
    assert len(rest) == 3
    assert torch.equal(rest[0], ahead)


def test_a_save_in_the_middle_of_a_step_is_of_the_step_before(tmp_path):
    run = Run(max_physical_batch_size=2).train_to(4)
    x, y = next(iter(run.loader))
    classify(run.model, x.to(device()), y.to(device()), run.criterion).backward()
    run.optimizer.step()
    assert run.optimizer.accumulating
    run.save(tmp_path)
    assert_same(second_part("single", tmp_path), uninterrupted("single"), 1e-5)


def test_a_look_at_the_batches_before_a_save_is_kept(tmp_path):
    run = Run()
    next(iter(run.loader))
    expected = run.save(tmp_path).train_to(10).outcome()
    assert_same(second_part("single", tmp_path), expected)


def test_entries_of_ones_own_and_a_missing_scaler(tmp_path):
    run = Run().train_to(5)
    parts = run.parts() | {"scaler": None}
    run.engine.save_checkpoint(tmp_path, **parts, checkpoint_dict={"best": torch.ones(1)})
    other = Run()
    with pytest.warns(UserWarning, match="holds no loss scale"):
        found = other.engine.load_checkpoint(tmp_path, **other.parts())
    assert found == {"step": 5, "epoch": 1, "best": 1}


def test_a_seeded_resume_repeats_pythons_and_numpys_draws(tmp_path):
    Run().train_to(1).save(tmp_path)
    expected = random.random(), np.random.rand()
    Run().load(tmp_path)
    assert (random.random(), np.random.rand()) == expected


def test_the_settings_loss_scale_is_carried(tmp_path):
    first, second = (Loop(precision={"dtype": "fp16", "initial_loss_scale": s}) for s in (8, 64))
    first.engine.save_checkpoint(tmp_path, module=first.model, optimizer=first.optimizer)
    second.engine.load_checkpoint(tmp_path, module=second.model, optimizer=second.optimizer)
    assert second.optimizer.loss_scale == 8


@pytest.mark.parametrize("engine", [{"seed": SEED}, {"secure_mode": True}])
def test_no_file_holds_a_key_or_the_seed(tmp_path, engine):
    run = Run(engine=engine)
    torch.manual_seed(SEED)
    torch.rand(1, device=device())
    run.train_to(2).save(tmp_path)
    key = run.engine._key._key
    keys = [k.secret for k in (key, *map(key.derive, ("noise", "sampling", "generators")))]
    secrets = [*keys, *(k.hex().encode() for k in keys), b"%d" % SEED, SEED.to_bytes(4, "little")]
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    written += [pickle.dumps(run.optimizer.state_dict()), repr(vars(run.engine)).encode()]
    written += [repr(run.engine.privacy_record(1e-5)).encode()]
    found = [secret for secret in secrets if any(secret in content for content in written[:-2])]
    assert found == []
    assert not any(k in content for k in secrets[:8] for content in written[-2:])


def test_a_model_that_has_moved_since_make_private_saves_its_new_devices_generator():
    run, gpu = Run(), torch.device("cuda", 1)
    mechanism = mechanism_behind(run.optimizer)
    group = CheckpointGroup(mechanism.layout.ranks)
    for parameter in run.model.parameters():
        parameter.__class__ = type("Moved", (torch.nn.Parameter,), {"device": gpu})
    with mock.patch.object(progress.generators, "seal") as seal:
        progress.note(mechanism, key := object(), group)
    assert seal.call_args.args[:2] == (key, gpu)
