# A small chat model that is quick on any CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
