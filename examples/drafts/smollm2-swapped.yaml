# distilgpt2, which has another tokenizer, as a draft for SmolLM2-135M from a cache of its policy.
algorithm: external
draft-model: distilbert/distilgpt2
swap-vocabulary: true
batch-size: 1
accumulate: 2
learning-rate: 3.0e-4
warmup-steps: 4
decay-steps: 32
max-steps: 32
