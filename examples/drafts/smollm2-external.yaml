# SmolLM2-135M as a draft for SmolLM2-360M, from a cache of the latter's top-k policy.
algorithm: external
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
batch-size: 1
accumulate: 4
warmup-steps: 4
decay-steps: 32
max-steps: 32
