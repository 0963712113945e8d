"""llm_compressor_recipes.py MODEL OUT TOKENIZER RECIPE ...: each recipe's result, on random tokens, in OUT."""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.core import reset_session
from transformers import AutoModelForCausalLM, AutoTokenizer

name, out, tokenizer, *recipes = sys.argv[1:]
ids, processor = torch.randint(3, 100, (4, 32)), AutoTokenizer.from_pretrained(tokenizer)
data = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
Path(out).mkdir()
for recipe in map(Path, recipes):
    reset_session()
    try:
        model = AutoModelForCausalLM.from_pretrained(name)
        oneshot(model=model, processor=processor, dataset=data, recipe=str(recipe), num_calibration_samples=4)
        model.save_pretrained(Path(out, recipe.stem), save_compressed=True)
    except Exception as error:
        print(f"{recipe.stem}: {type(error).__name__}: {str(error)[:200]}", file=sys.stderr)
