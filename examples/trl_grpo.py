"""Reinforcement learning with TRL's GRPO, on a tiny model. Run it with `stepstats run examples/trl_grpo.py`."""

import time

from datasets import Dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from trl import GRPOConfig, GRPOTrainer


def reward(completions: list[str], **_: object) -> list[float]:
    time.sleep(0.2)  # As if a verifier ran.
    return [float(len(completion) % 7) for completion in completions]


tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=16))
prompts = Dataset.from_dict({"prompt": [f"Say {number}" for number in range(16)]})
options = GRPOConfig(
    "checkpoints/grpo",
    max_steps=6,
    per_device_train_batch_size=2,
    num_generations=2,
    max_completion_length=8,
    save_strategy="no",
    bf16=False,
    report_to="none",
)
trainer = GRPOTrainer(model, reward, options, train_dataset=prompts, processing_class=tokenizer)
trainer.train()
