"""Checks that the optimiser and its schedule fit a job's steps, and says what they are."""

from functools import partial

from raygnn.jobs.job import Job
from raygnn.spec.errors import InputError, counted
from raygnn.training.messages import TrainerSetup


def check_optimizer(job: Job, setup: TrainerSetup) -> list[str]:
    """Raise if a training job cannot use its optimiser or its schedule. Otherwise return notes on them for the log."""
    training, settings = job.spec.training, setup.optimization
    chosen, rates, steps = training.optimizer, settings.rates, training.epochs * setup.schedule.count("train")
    if chosen.import_path is not None:
        from raygnn.jobs.trials.optimizer import try_optimizer

        trial = partial(try_optimizer, job.user_functions[chosen.import_path].given, settings)
        job.tried(f"optimizer {chosen} {settings.weight_decay > 0} {rates.varies}", trial)
    if training.lr_schedule.ends and rates.warmup >= rates.length:
        raise InputError(
            f"training.warmup_steps: {rates.warmup:,} leaves no step for the {rates.name} schedule, which ends after "
            f"{counted(rates.length, 'step')}. Lower it"
        )
    notes = []
    if not chosen.is_default:
        known = chosen.description
        notes.append(f"The optimiser is {known.torch_name if known else chosen.import_path}.")
        if chosen.name == "adamw" and not training.weight_decay:
            notes[-1] += " With training.weight_decay at 0, it is the same as Adam."
    if rates.varies:
        notes.append(f"The learning rate {_course(setup)}. The job has {counted(steps, 'step')}.")
    if any(setup.dims.learned):
        how = f"Learned embeddings use sparse Adam{'' if chosen.is_default else ' all the same'}"
        how += f", with a learning rate of {setup.learned.lr:g}{' on the same schedule' * rates.varies}."
        notes.append(how + " Each row's gradient is clipped by itself." * (settings.clip_norm is not None))
    elif keys := [f"training.{key}" for key in ("embedding_lr", "embedding_weight_decay") if getattr(training, key)]:
        notes.append(f"No node has a learned embedding, so nothing uses {' or '.join(keys)}.")
    return notes


def _course(setup: TrainerSetup) -> str:
    """Describe the schedule, as words to follow "The learning rate"."""
    rates, lr = setup.optimization.rates, setup.optimization.lr
    epochs = counted(rates.length // max(1, setup.schedule.count("train")), "epoch")
    start = f"rises to {lr:g} over {counted(rates.warmup, 'step')}" if rates.warmup else f"starts at {lr:g}"
    if rates.name == "constant":
        return start
    if rates.name == "step":
        return f"{start}, and is multiplied by {rates.factor:g} after every {epochs}"
    shape = "along a cosine" if rates.name == "cosine" else "linearly"
    return f"{start}, and falls {shape} to {lr * rates.factor:g} after {epochs}"
