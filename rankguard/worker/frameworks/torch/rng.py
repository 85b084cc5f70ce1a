"""torch's random generators."""

import torch

from rankguard.worker.local_state.rng import Rng, standard_generator


def torch_generator(generator: torch.Generator) -> Rng:
    def put(data: bytes) -> None:
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    return Rng(lambda: generator.get_state().numpy().tobytes(), put)


def cuda_generator() -> Rng:
    """That of the current device. A job that never starts CUDA is not made to."""

    def get() -> bytes:
        return torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else b""

    def put(data: bytes) -> None:
        if data:
            torch.cuda.init()  # or torch would put this off, and then let an earlier manual_seed() overrule it
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        elif torch.cuda.is_initialized():  # nothing had been drawn then
            torch.cuda.manual_seed(torch.cuda.initial_seed())

    return Rng(get, put)


def any_generator(value: object) -> Rng | None:
    return torch_generator(value) if isinstance(value, torch.Generator) else standard_generator(value)
