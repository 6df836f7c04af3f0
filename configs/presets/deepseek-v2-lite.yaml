# 29 GiB of weights, and 30.4 KiB of cache a token (MLA).
model: deepseek-ai/DeepSeek-V2-Lite-Chat
