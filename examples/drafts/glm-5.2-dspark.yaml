# A DSpark draft for GLM-5.2, from the cache of examples/configs/glm-5.2.yaml. For 8 nodes of 8 GPUs.
cache: caches/glm-5.2
out: drafts/glm-5.2-dspark
algorithm: dspark
# A row of the embedding that published DSpark drafts of GLM-5.2 use for it.
mask-token: 154856

# The target's latent attention gives no sizes for plain heads.
num-layers: 5
num-heads: 64
num-kv-heads: 16
head-dim: 64
intermediate-size: 12288
block-size: 7
num-anchors: 512
markov-rank: 256

# 512 samples a step on 64 ranks.
batch-size: 1
accumulate: 8
max-length: 4096
learning-rate: 6.0e-4
warmup-steps: 800
decay-steps: 20000
max-steps: 20000
save-every: 1000
# 1.7 billion trained weights: master copies, gradients and moments take 27 GB for each rank.
offload: true
