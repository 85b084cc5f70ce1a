"""Fine-tunes distilgpt2 with Hugging Face's Trainer. It knows nothing of rankguard.

hf_trainer.py OUTPUT_DIR [STEP_AFTER_WHICH_RANK_1_IS_KILLED]
"""

import os
import signal
import sys
from pathlib import Path

import faults
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

MODEL = "distilbert/distilgpt2"
output, *kill_after = sys.argv[1:]


class Witness(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        faults.trace("step", step=state.global_step, attempt=int(attempt))
        if [str(state.global_step)] == kill_after and (args.process_index, attempt) == (1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)


Path(output).mkdir(exist_ok=True)  # the Trainer makes it on rank 0 only, and every rank lists it
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(MODEL)
trainer = Trainer(
    model,
    TrainingArguments(
        output,
        max_steps=6,
        save_steps=3,
        save_total_limit=1,
        logging_steps=1,
        per_device_train_batch_size=2,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
    ),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(f"Rank {n} finished step {3 * n} and went on.") for n in range(32)],
    callbacks=[Witness()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
faults.trace("losses", losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
faults.save_result("trainer", {"model": model})
