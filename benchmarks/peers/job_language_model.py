"""A script with a realistic set-up: a pretrained model, and text to tokenise."""

import pydoc_data.topics

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer
from workload import args, backward, finished

import rankguard

NAME = "distilbert/distilgpt2"
TOKENS = 32


def tokenise():
    texts = list(pydoc_data.topics.topics.values())
    tokens = [token for row in AutoTokenizer.from_pretrained(NAME)(texts, verbose=False)["input_ids"] for token in row]
    return torch.tensor(tokens[: len(tokens) // TOKENS * TOKENS]).view(-1, 1, TOKENS)


@rankguard.resilient
def train(job):
    batches = job.once(tokenise)
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(NAME).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(args.steps):
        with job.attempt():
            batch = batches[step * job.world_size + job.rank]
            with job.update(backward(model(batch, labels=batch).loss, step, job.rank)):
                optimizer.step()
                optimizer.zero_grad()
            finished(step, job.rank, model)


train()
