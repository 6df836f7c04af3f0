# 13.5 GiB of weights, and 128 KiB of cache a token.
model: mistralai/Mistral-7B-Instruct-v0.3
