"""What happens at which step: the learning rate, display, validation and saving."""

import math
from decimal import Decimal

from rankguard.trainer.config.schema import Config


def learning_rate(config: Config, step: int) -> float:
    """For the step that begins when so many are done."""
    rate = config.learning_rate
    if step < rate.warmup_steps:
        return rate.start_lr * (step + 1) / rate.warmup_steps
    decayed = (step - rate.warmup_steps) // rate.decay_steps * rate.decay_steps
    share = min(decayed / max(config.training.numb_steps - rate.warmup_steps, 1), 1)
    start = rate.start_lr
    stop = rate.stop_lr or 0.0
    if rate.type == "exp":
        return start * math.pow(stop / start, share)
    left = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}[rate.type]
    return stop + (start - stop) * left


def displays(config: Config, step: int) -> bool:
    """Here and below, `step` counts from 1, as users see it."""
    return config.training.disp_training and (step == 1 or _is_multiple(step, config.training.disp_freq))


def validates(config: Config, step: int) -> bool:
    validating = config.validating
    if not validating.full_validation or validating.full_val_start == 1:
        return False
    scale = config.training.numb_steps if validating.full_val_start < 1 else 1
    first = int(Decimal(repr(validating.full_val_start)) * scale)  # as floats, 0.29 * 100 is below 29
    return step >= first and (step - first) % validating.validation_freq == 0


def saves(config: Config, step: int) -> bool:
    return step == config.training.numb_steps or _is_multiple(step, config.training.save_freq)


def _is_multiple(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
