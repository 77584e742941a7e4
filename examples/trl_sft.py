"""Fine-tunes with TRL and LoRA, evaluating and saving on the way. Run it with `stepstats run examples/trl_sft.py`."""

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)  # One layer, so that a CPU will do.
texts = Dataset.from_dict({"text": [f"What is {number} plus {number}? It is {2 * number}." for number in range(32)]})
options = SFTConfig(
    "checkpoints/sft",
    max_steps=8,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    per_device_eval_batch_size=2,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    bf16=False,
    report_to="none",
)
adapter = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
trainer = SFTTrainer(model, options, train_dataset=texts, eval_dataset=texts.select(range(6)), peft_config=adapter)
trainer.train()
