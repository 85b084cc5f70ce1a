"""torch's random generators."""

import torch

from rankguard.worker.generators import Generator, standard_generator


def torch_generator(generator: torch.Generator) -> Generator:
    def put(data: bytes) -> None:
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    return Generator(lambda: generator.get_state().numpy().tobytes(), put)


def any_generator(value: object) -> Generator | None:
    return torch_generator(value) if isinstance(value, torch.Generator) else standard_generator(value)
