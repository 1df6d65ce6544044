"""`fsdp-dp plan`: a job's noise, steps, ε and memory, without its weights and without training."""

import math

from fsdp_dp.figures import rounded_up
from fsdp_dp.job.advice import Advice
from fsdp_dp.job.data.records import Records, require_room_for_bands
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.launcher import rank_count
from fsdp_dp.job.memory import Memory, capacity_here, image_shape, in_words
from fsdp_dp.job.schema import Config
from fsdp_dp.job.spending import Spending
from fsdp_dp.job.terminal import say
from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.history import sampled


def print_plan(config: Config, units: int | None, nodes: int, capacity: float | None) -> None:
    image: tuple[int, ...] = ()
    digest = None
    if units is None:
        records = Records(config)
        records.require_a_batch()
        say(*records.summary())
        units, image, digest = records.units, image_shape(config, records), records.digest
    elif units < config.train.batch_size:
        raise JobError(f"--records must be at least train.batch_size, {config.train.batch_size}")
    advice, steps = _print_privacy(config, units, digest), config.train.total_steps(units)
    per_node = rank_count(config.nproc)
    memory = Memory(config, units, per_node * nodes, per_node, image)
    say(f"parameters: {memory.total:,}, of which {memory.trained:,} are trained")
    if (most := config.train.max_physical_batch_size) == "auto":
        capacity = capacity or capacity_here(per_node)
        most = memory.most_records(capacity)
        say(f"train.max_physical_batch_size: {most}, for a device of {in_words(capacity)}")
    parts = memory.parts(most)
    say(
        f"estimated memory per rank, on {per_node * nodes} ranks with {config.parallel.strategy}: "
        f"{in_words(sum(parts.values()))}, besides torch's own"
    )
    for name, size in parts.items():
        say(f"  {in_words(size):>10}  {name}")
    if memory.obstacle:
        say(f"That leaves out the activations, as the model needs real values: {memory.obstacle}")
    if advice is not None:
        say(*advice.on_batches(steps), advice.on_bands(steps, memory.bytes_per_band))


def _print_privacy(config: Config, units: int, digest: str | None) -> Advice | None:
    privacy, steps = config.privacy, config.train.total_steps(units)
    units += privacy.canaries or 0
    require_room_for_bands(config, units)
    plan, before = Spending(config, units, digest).preview(steps)
    rate, sigma = config.train.batch_size / units, plan.noise_multiplier or privacy.noise_multiplier
    asked = privacy.delta, privacy.accountant
    if sigma is None:
        assert privacy.target_epsilon is not None
        target = privacy.target_epsilon
        sigma = accountants.calibrate(
            target, *asked, lambda s: sampled(s, rate, steps, privacy.bands)
        )
    found = accountants.epsilon(before + sampled(sigma, rate, steps, privacy.bands), *asked)
    say(f"steps: {steps} ({steps * rate:.3g} epochs), at sample rate {rate:.6g}")
    say(f"noise multiplier (sigma): {rounded_up(sigma, 5):g}")
    unit = "user" if config.data.user_column else "record"
    say(f"epsilon: {rounded_up(found.value):g} at delta = {privacy.delta:g}, per {unit}")
    if plan.others:
        say(f"That counts {plan.others} steps of other runs.")
    if found.remark:
        say(found.remark)
    if privacy.max_epsilon is not None and found.value > privacy.max_epsilon:
        say(f"privacy.max_epsilon will end the run sooner, at {privacy.max_epsilon:g}.")
    if privacy.delta * units > 1:
        say(f"delta is above one over the {units} {unit}s, so one may be exposed whole; lower it.")
    spent = accountants.epsilon(before, *asked).value
    is_private = spent < 0.99 * found.value < math.inf
    return Advice(config, units, found.value, before) if is_private else None
