"""Quantizes on two ranks a model that stays on disk: offloaded_quantization.py [MODEL]"""

import sys
from pydoc_data.topics import topics

from datasets import Dataset
from transformers import AutoModelForCausalLM

import shardwright as sw

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def main():
    with sw.offloaded():
        model = AutoModelForCausalLM.from_pretrained(name, device_map="disk")
    data = Dataset.from_dict({"text": list(topics.values())[:20]})
    return sw.quantize(model, data, out="quantized", samples=16, length=256, held_out=2, overwrite=True).kl


if __name__ == "__main__":
    print(sw.launch(main, ranks=2))
