"""Generates text with a pretrained model. Run it with `stepstats run examples/generate.py`."""

import time

from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

for prompt in ("The profiler said", "A step takes", "Every second belongs"):
    inputs, start = tokenizer(prompt, return_tensors="pt"), time.perf_counter()
    tokens = model.generate(**inputs, min_new_tokens=8, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(f"{time.perf_counter() - start:.3f} s, {inputs.input_ids.numel()} tokens in: {tokenizer.decode(tokens[0])!r}")
