"""Run this, and then `stepstats summary runs/huggingface`."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from stepstats.integrations.huggingface import StepStatsCallback

config = GPT2Config(vocab_size=1000, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (160, 64))]
arguments = TrainingArguments(num_train_epochs=1, gradient_accumulation_steps=2, save_strategy="no", report_to="none")

trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts)
trainer.add_callback(StepStatsCallback("runs/huggingface"))
trainer.train()
