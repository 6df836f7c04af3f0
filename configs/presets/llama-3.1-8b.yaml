# 15 GiB of weights, and 128 KiB of cache a token. The model is gated: set HF_TOKEN.
model: meta-llama/Llama-3.1-8B-Instruct
