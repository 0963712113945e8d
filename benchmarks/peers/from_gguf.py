"""from_gguf.py MODEL FILE OUT: saves MODEL with the dequantized weights of a GGUF file, in float32."""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM

name, file, out = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
model.load_state_dict(
    AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype="float32").state_dict()
)
model.save_pretrained(out)
