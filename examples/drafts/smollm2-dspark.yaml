# A DSpark draft for SmolLM2-135M that one CPU core trains in minutes.
algorithm: dspark
mask-token: <empty_output>
num-layers: 1
markov-rank: 64
num-anchors: 48
draft-vocab-size: 4096
batch-size: 1
max-length: 384
learning-rate: 1.0e-3
decay-steps: 480
max-steps: 480
