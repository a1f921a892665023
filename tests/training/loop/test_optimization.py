"""Every optimiser, schedule and clipping beside a plain torch loop, with the state saved and loaded on the way."""

import inspect

import pytest
import safetensors.torch
import torch
from torch.optim import lr_scheduler

from raygnn.spec.errors import InputError
from raygnn.spec.job import Training
from raygnn.spec.loading.loader import load_section
from raygnn.spec.optimizer import OPTIMIZERS
from raygnn.training.loop.optimization import Optimization
from raygnn.training.optimizer_settings import OptimizerSettings

STEPS_IN_EPOCH, EPOCHS, LR = 10, 10, 0.01
ARGS = {
    "adam": {"amsgrad": True, "betas": (0.8, 0.9)},
    "sgd": {"momentum": 0.9, "nesterov": True},
    "rmsprop": {"momentum": 0.5, "centered": True},
    "asgd": {"t0": 20},
}


def settings_for(**keys):
    return OptimizerSettings.of(load_section(Training, {"lr": LR, "epochs": EPOCHS} | keys, "training"), STEPS_IN_EPOCH)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def find_gradient(model, step):
    x = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
    model.zero_grad()
    (model(x) - x.sum(dim=1, keepdim=True)).square().mean().backward()


def plain_optimizers(name, model, decay):
    weights = list(model.parameters())
    if name == "muon":
        muon = torch.optim.Muon(weights[::2], LR, adjust_lr_fn="match_rms_adamw", **decay)
        return [muon, torch.optim.AdamW(weights[1::2], LR, fused=True, **decay)]
    (kind,) = (getattr(torch.optim, each) for each in torch.optim.__all__ if each.lower() == name)
    return [kind(weights, LR, **decay, **ARGS.get(name, {}), **({"fused": True} if name in ("adam", "adamw") else {}))]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_interrupted_optimiser_equals_torchs(name):
    decay = {} if name == "rprop" else {"weight_decay": 0.01}
    schedule = {} if name == "rprop" else {"lr_schedule": {"name": "step", "epochs": 4, "factor": 0.5}}
    settings = settings_for(optimizer={"name": name, "args": ARGS.get(name, {})}, clip_grad_norm=1, **decay, **schedule)
    ours, plain = network(), network()
    optimization, optimizers = Optimization(list(ours.parameters()), settings), plain_optimizers(name, plain, decay)
    schedulers = [lr_scheduler.StepLR(each, 4 * STEPS_IN_EPOCH, 0.5) for each in optimizers if schedule]
    norms = []
    for step in range(1, EPOCHS * STEPS_IN_EPOCH + 1):
        if step in (1, 2, 55):
            saved = safetensors.torch.save(optimization.state())
            optimization = Optimization(list(ours.parameters()), settings)
            optimization.load(safetensors.torch.load(saved))
        find_gradient(ours, step)
        optimization.step(step)
        find_gradient(plain, step)
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1))
        for each in (*optimizers, *schedulers):
            each.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert max(norms) > 1 and not torch.equal(ours[0].weight, network()[0].weight)
    state = sum(each.numel() for each in optimization.state().values() if each.dim())
    assert state <= settings.optimizer.moments * sum(each.numel() for each in ours.parameters())


@pytest.mark.parametrize("name", ["constant", "cosine", "linear"])
@pytest.mark.parametrize("warmup", [0, 1, 15])
def test_schedules_equal_torchs(name, warmup):
    factor, steps = {} if name == "constant" else {"factor": 0.1, "epochs": 8}, 8 * STEPS_IN_EPOCH - warmup
    rates = settings_for(lr_schedule={"name": name} | factor, warmup_steps=warmup).rates
    optimizer = torch.optim.SGD(network().parameters(), 1)
    scheduler = {
        "constant": lambda: lr_scheduler.ConstantLR(optimizer, 1),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, steps, 0.1),
        "linear": lambda: lr_scheduler.LinearLR(optimizer, 1, 0.1, steps),
    }[name]()
    expected = [step / warmup for step in range(1, warmup + 1)]
    for _ in range(steps):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    expected += scheduler.get_last_lr() * 2 * STEPS_IN_EPOCH
    assert [rates.at(step + 1) for step in range(len(expected))] == pytest.approx(expected)


def test_each_of_torchs_optimisers_is_offered_with_its_arguments_or_refused_with_a_reason():
    kinds = {name: getattr(torch.optim, name) for name in torch.optim.__all__ if name != "Optimizer"}
    ours = {"params", "lr", "weight_decay", "maximize", "foreach", "fused", "capturable", "differentiable"}
    for name, kind in (each for each in kinds.items() if isinstance(each[1], type)):
        if known := OPTIMIZERS.get(name.lower()):
            arguments = inspect.signature(kind).parameters.keys()
            assert (arguments - ours, "weight_decay" in arguments) == (known.args.keys(), known.has_weight_decay)
        else:
            with pytest.raises(InputError, match=f"optimizer.name: {name} (needs a closure|takes only sparse)"):
                settings_for(optimizer=name)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": "adamv"}, "optimizer.name: 'adamv' is not known. Did you mean"),
        ({"optimizer": {"name": "sgd", "import": "a:B"}}, "optimizer.name: give either"),
        ({"optimizer": {"args": {"lr": 0.1}}}, "optimizer.args.lr: .*Set training.lr"),
        ({"optimizer": {"args": {"momentum": 0.9}}}, "optimizer.args.momentum: Adam has no such .* betas"),
        ({"optimizer": {"args": {"maximize": True}}}, "optimizer.args.maximize: is set by raygnn"),
        ({"optimizer": {"args": {"betas": 0.9}}}, "optimizer.args.betas: should be a list of 2"),
        ({"optimizer": {"args": {"betas": [0.9, 1]}}}, "optimizer.args.betas: item 2 should be less than 1"),
        ({"optimizer": {"args": {"eps": "small"}}}, "optimizer.args.eps: should be a valid number"),
        ({"optimizer": {"args": {"eps": float("nan")}}}, "optimizer.args: give only finite"),
        ({"optimizer": {"name": "sgd", "args": {"nesterov": True}}}, "optimizer.args.nesterov: needs a momentum"),
        ({"optimizer": "rprop", "weight_decay": 0.1}, "weight_decay: Rprop has none"),
        ({"optimizer": "rprop", "warmup_steps": 5}, "warmup_steps: Rprop reads"),
        ({"lr_schedule": {"factor": 0.5}}, "lr_schedule.factor: is for a rate that falls"),
        ({"lr_schedule": {"name": "step", "factor": 0}}, "lr_schedule.factor: 0 would"),
        ({"lr_schedule": {"name": "step", "gamma": 0.5}}, "Did you mean 'factor'"),
        ({"lr_schedule": {"name": "cosine", "epochs": 5}}, "lr_schedule.epochs: .* 0 after 5 of the 10"),
        ({"clip_grad_norm": 0}, "clip_grad_norm: should be greater than 0"),
    ],
)
def test_mistakes_are_refused_by_their_key(keys, message):
    with pytest.raises(InputError, match=message):
        settings_for(**keys)
