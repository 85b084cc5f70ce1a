"""Trains tiny models of every kind that `rankguard export` knows for two steps: exported.py plain|pretrained.

Rank 0 leaves what each export is compared with in the folder `expected`.
"""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import rankguard

EXPECTED = Path(os.environ["TEST_OUT"], "expected")
TOKENS = torch.arange(12).reshape(2, 6)


def layers():
    return nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Linear(10, 6, bias=False), nn.Linear(6, 1))


def plain_models():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    grid = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    split = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 7))
    parallelize_module(split, grid["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(split, mesh=grid["data"])
    sharded = fully_shard(layers())
    sharded.register_buffer("table", distribute_tensor(torch.randn(7, 3), sharded[0].weight.device_mesh, [Shard(0)]))
    partly_compiled = layers()
    partly_compiled[2] = torch.compile(partly_compiled[2], backend="eager")
    wrapped = torch.compile(DistributedDataParallel(partly_compiled), backend="eager")
    torch.compiler.set_stance("force_eager")
    return {"model": wrapped, "sharded": sharded, "split": split}


def pretrained_models():
    import peft
    import transformers

    def gpt():
        config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2)
        config.bos_token_id = config.eos_token_id = 0
        return transformers.GPT2LMHeadModel(config)

    def base():
        return transformers.GPT2LMHeadModel.from_pretrained(EXPECTED / "base")

    def lora(**options):
        return peft.LoraConfig(r=2, lora_alpha=7, target_modules=["c_attn"], fan_in_fan_out=True, **options)

    first = gpt()
    if dist.get_rank() == 0:
        first.save_pretrained(EXPECTED / "base")
    dist.barrier()
    two = peft.get_peft_model(base(), lora(use_dora=True, modules_to_save=["ln_f"]))
    two.add_adapter("other", lora())
    unfrozen = peft.get_peft_model(base(), lora(), adapter_name="mine")
    unfrozen.get_base_model().transformer.ln_f.requires_grad_(True)
    resized = base()
    resized.resize_token_embeddings(60, mean_resizing=False)
    built_in = base()
    built_in.add_adapter(lora())
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=3, **sizes)
    prompt = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    return {
        "model": DistributedDataParallel(gpt()),
        "half": fully_shard(gpt().bfloat16()),
        "experts": transformers.MixtralForCausalLM(experts),
        "lora": fully_shard(peft.get_peft_model(base(), lora(task_type="CAUSAL_LM"))),
        "two": two,
        "unfrozen": unfrozen,
        "resized": peft.get_peft_model(resized, lora()),
        "built_in": built_in,
        "prompt": peft.get_peft_model(base(), peft.PromptTuningConfig(**prompt)),
        "encoded": peft.get_peft_model(base(), peft.PromptEncoderConfig(encoder_hidden_size=4, **prompt)),
        "holder": nn.ModuleDict({"net": peft.get_peft_model(base(), lora())}),
        "pair": nn.ModuleDict({"student": gpt(), "head": nn.Linear(2, 2)}),
    }


def leave_expected(name, model):
    state = {key: item.full_tensor() if isinstance(item, DTensor) else item for key, item in model.state_dict().items()}
    expected = {"state": copy.deepcopy(state)}
    if sys.argv[1] == "pretrained":
        inner = next(module for module in model.modules() if hasattr(module, "save_pretrained"))
        with torch.no_grad():
            expected["logits"] = inner.eval()(TOKENS).logits
        if name in ("lora", "two", "resized", "built_in", "prompt"):
            inner.save_pretrained(EXPECTED / f"{name}_{dist.get_rank()}")
    if dist.get_rank() == 0:
        torch.save(expected, EXPECTED / f"{name}.pt")


@rankguard.resilient
def train(job):
    torch.manual_seed(0)
    EXPECTED.mkdir(exist_ok=True)
    models = plain_models() if sys.argv[1] == "plain" else pretrained_models()
    optimizer = torch.optim.Adam(models["model"].parameters())
    alone, _ = dist.new_subgroups(1)
    mine = {"w": torch.full([2], float(dist.get_rank()))}
    others = {"own": rankguard.per_rank(dict(mine)), "stage": rankguard.per_group(dict(mine), alone)}
    job.protect(optimizer=optimizer, **models, **others)
    for step in job.steps(2):
        if sys.argv[1] == "plain":
            models["model"](torch.randn(4, 6) + dist.get_rank()).sum().backward()
        with job.update(), torch.no_grad():
            optimizer.step()
            torch.manual_seed(step)
            for model in models.values():
                for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
                    (parameter.to_local() if isinstance(parameter, DTensor) else parameter).add_(0.1 * torch.randn(()))
    for name, model in models.items():
        leave_expected(name, model)


train()
