"""`transformers serve` for a packed model: an OpenAI-compatible server. Takes all its options.

pip install "transformers[serving]"
torch-rknn convert HuggingFaceTB/SmolLM2-135M-Instruct smollm
python examples/serve.py smollm --port 8000
"""

import typer
from transformers.cli.serve import Serve

import torch_rknn  # at the top, so that the server's model process learns the packed format too

if __name__ == "__main__":
    torch_rknn.use_big_cores()
    typer.run(Serve)
