"""The worker's messages name the API of a resilient function, which a trainer's user has never written."""

_REPLACEMENTS = {
    "argument 1 of job.update()": "the loss",
    "scalar 1 of job.update()": "the loss",
    "argument 2 of job.update()": "the gradient norm",
    "scalar 2 of job.update()": "the gradient norm",
    "the block of job.update()": "the optimizer's step",
    "before job.update()": "before the optimizer's step",
    " Move it before the block to avoid that.": "",
    " Move it into the block to avoid that.": "",
    "job.ignore('loader')": "rankguard.protect(trainer, ignore=['loader'])",
}


def for_trainer(text: str) -> str:
    for old, new in _REPLACEMENTS.items():
        text = text.replace(old, new)
    return text
