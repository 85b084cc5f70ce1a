"""What the checkpoints of distilgpt2 with LoRA cost, and how much memory `rankguard export` takes.

With no arguments, this starts the jobs. The first downloads distilbert/distilgpt2.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from event_log import events_of

MODEL = "distilbert/distilgpt2"
SAVES = 8
RANKGUARD = [sys.executable, "-m", "rankguard"]


def lora_job():
    import peft
    import torch
    import transformers

    import rankguard

    @rankguard.resilient
    def train(job):
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = torch.nn.parallel.DistributedDataParallel(peft.get_peft_model(base, config).train())
        optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
        job.protect(model=model, optimizer=optimizer)
        for step in job.steps(2 * SAVES):
            while step and step % 2 == 0 and len(events_of(Path("rankguard_logs"), "checkpoint_saved")) < step // 2:
                time.sleep(0.05)  # so that no step runs beside a save
            tokens = torch.randint(50_000, (2, 32))
            model(tokens, labels=tokens).loss.backward()
            with job.update():
                optimizer.step()
                optimizer.zero_grad()

    train()


def sharded_job():
    """Saves 2 GB in four tensors."""
    import torch
    from torch.distributed.tensor import Shard, init_device_mesh, ones

    import rankguard

    @rankguard.resilient
    def train(job):
        mesh = init_device_mesh("cpu", (2,))
        tensors = {f"w{at}": ones(12_500, 10_000, device_mesh=mesh, placements=[Shard(at % 2)]) for at in range(4)}
        job.protect(model=torch.nn.ParameterDict(tensors))
        for _ in job.steps(1):
            with job.update():
                pass

    train()


def launch(folder, job, *flags):
    folder.mkdir()
    command = [*RANKGUARD, "run", "--worker_num=2", "--checkpoint_dir=saved", "--no_standby", *flags, __file__, job]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit((done.stdout + done.stderr)[-3000:])
    return folder / "saved"


def report_saves(saved):
    seen = set()
    written = []
    for checkpoint in sorted(saved.glob("step_*")):
        files = {(path.stat().st_ino, path.stat().st_size) for path in checkpoint.iterdir() if path.is_file()}
        written.append(sum(size for _, size in files - seen) / 1e6)
        seen |= files
    first, *later = (event["seconds"] for event in events_of(saved.parent / "rankguard_logs", "checkpoint_saved"))
    print(f"the first checkpoint  {written[0]:7.1f} MB  {first:.2f} s in the background")
    print(f"each later one        {max(written[1:]):7.1f} MB  {statistics.median(later):.2f} s", end=" ")
    print(f"({min(later):.2f} to {max(later):.2f})")
    print(f"all {len(written)} on disk         {sum(written):7.1f} MB")


def report_peak(what, command):
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command} failed")
    print(f"{what:50} {usage.ru_maxrss * 1024 / 1e6:7.0f} MB at most  {time.perf_counter() - began:5.1f} s")


def report_export(what, saved, *flags):
    report_peak(what, [*RANKGUARD, "export", saved, saved.with_name("out"), *flags])
    shutil.rmtree(saved.with_name("out"))


def main():
    with tempfile.TemporaryDirectory() as name:
        saved = launch(Path(name, "lora"), "lora", "--checkpoint_every=2", f"--checkpoint_keep={SAVES}")
        report_saves(saved)
        report_export("the adapter", saved)
        report_export("the whole state dict", saved, "--state_dict")
        saved = launch(Path(name, "sharded"), "sharded")
        report_export("2 GB of shards, as safetensors", saved)
        report_export("2 GB of shards, as torch.distributed.checkpoint", saved, "--format=dcp")
        report_peak("importing that library alone", [sys.executable, "-c", "import torch.distributed.checkpoint"])
        load = "import sys, rankguard; rankguard.load(sys.argv[1])"
        report_peak("2 GB of shards, by rankguard.load", [sys.executable, "-c", load, saved])


if __name__ == "__main__":
    if sys.argv[1:] == ["lora"]:
        lora_job()
    elif sys.argv[1:] == ["sharded"]:
        sharded_job()
    else:
        main()
