"""Fine-tunes SmolLM2 on two ranks, on the reference manual that ships with Python, and opens the result."""

import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer

with tempfile.TemporaryDirectory() as folder:
    text, out = Path(folder, "python.txt"), Path(folder, "model")
    text.write_text("\n".join(topics.values()), encoding="utf-8")
    options = ["--data", text, "--layout", "ulysses=2", "--length", "1024", "--steps", "10", "--out", out]
    command = ["shardwright", "train", "HuggingFaceTB/SmolLM2-135M-Instruct", *map(str, options + sys.argv[1:])]
    print("$", *command, flush=True)
    if status := subprocess.run([sys.executable, "-m", *command]).returncode:
        sys.exit(status)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    prompt = tokenizer('The "with" statement', return_tensors="pt")
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=40, do_sample=False)[0]))
