# An EAGLE-3 draft for SmolLM2-135M that one CPU core trains in minutes.
algorithm: eagle3
unroll: 3
draft-vocab-size: 4096
batch-size: 1
max-length: 384
learning-rate: 1.0e-3
decay-steps: 240
max-steps: 240
